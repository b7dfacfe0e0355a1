"""Inline PTX. Operands are written $0, $1, …, results first."""

import re
from typing import Any

import cutlass.cute as cute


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


def compute(result: Any, text: str, *inputs: Any) -> Any:
    """A pure function of registers, which the compiler may move, merge or drop."""
    return cute.arch.inline_ptx(
        _named(text, 1), write_only_types=[result], read_only_args=list(inputs), has_side_effects=False
    )


def fetch(results: list[Any], text: str, *inputs: Any) -> list[Any]:
    """An instruction with results that keeps its place in program order."""
    values = cute.arch.inline_ptx(
        _named(text, len(results)), write_only_types=results, read_only_args=list(inputs)
    )
    return [values] if len(results) == 1 else list(values)
