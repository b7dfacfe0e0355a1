"""Inline PTX. Operands are written $0, $1, …, results first.

`compute` and `select` also hide how the DSL's versions differ, so that no other kernel file has to.
"""

import re
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass._mlir.dialects import llvm


def _named(text: str, results: int) -> str:
    def name(match: re.Match[str]) -> str:
        index = int(match[1])
        return f"{{$w{index}}}" if index < results else f"{{$r{index - results}}}"

    return re.sub(r"\$(\d+)", name, text)


def operands(first: int, count: int) -> str:
    """The vector operand `{$first, …}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def emit(text: str, *inputs: Any, when: Any = None) -> None:
    """An instruction that is run for its effect, by the threads for which `when` holds.

    `when` must not fold to a constant, for which the DSL writes invalid PTX.
    """
    cute.arch.inline_ptx(_named(text, 0), read_only_args=list(inputs), predicate=when)


def _register(kind: type[cutlass.Numeric]) -> str:
    """LLVM's letter for the registers that hold such a number."""
    return "f" if kind is cutlass.Float32 else {16: "h", 32: "r", 64: "l"}[kind.width]


def compute(result: Any, text: str, *inputs: Any) -> Any:
    """A pure function of registers, which the compiler may move, merge or drop.

    It goes to LLVM directly, because DSL 4.8's `inline_ptx` gives every instruction side effects.
    """
    numbers = [cutlass.as_numeric(each) for each in inputs]
    registers = ",".join(map(_register, (result, *map(type, numbers))))
    values = [each.ir_value() for each in numbers]
    return result(llvm.inline_asm(result.mlir_type, values, text, f"={registers}", has_side_effects=False))


def fetch(results: list[Any], text: str, *inputs: Any) -> list[Any]:
    """An instruction with results that keeps its place in program order."""
    values = cute.arch.inline_ptx(
        _named(text, len(results)), write_only_types=results, read_only_args=list(inputs)
    )
    return [values] if len(results) == 1 else list(values)


def keep_order(not_zero: Any) -> None:
    """ptxas moves nothing across a loop, even one that never repeats. So it cannot load early, and spill."""
    test = f"setp.eq.b{not_zero.width} never, $0, 0;"
    emit(f"{{ .reg .pred never; retry: bar.warp.sync -1; {test} @never bra retry; }}", not_zero)


def afresh(value: Any) -> Any:
    """The same value, through a shuffle. No register holds what follows from it, before this point."""
    return cute.arch.shuffle_sync(value, cute.arch.lane_idx())


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two numbers, with no branch. It is unsigned if either of them is.

    DSL 4.8's `select_` returns a bare value, which has no `bitcast`, and shifts and compares as if signed.
    """
    chosen = cutlass.select_(condition, if_true, if_false)
    for each in (if_true, if_false):
        if isinstance(each, cutlass.Integer) and not each.signed:
            return type(each)(chosen)
    return cutlass.as_numeric(chosen)
