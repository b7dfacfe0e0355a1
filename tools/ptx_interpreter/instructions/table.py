"""Opcodes to handlers. A pattern must match a whole opcode, so an unknown modifier is an error."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from tools.ptx_interpreter.faults import Fault, Kind
from tools.ptx_interpreter.parser import Instruction, Kernel
from tools.ptx_interpreter.warp import ALL_LANES, Op, Wait, Warp

Handler = Callable[[Warp, Op], Iterator[Wait] | None]
AnyHandler = TypeVar("AnyHandler", bound=Handler)
Together = Literal["warp", "mask"] | None


class _Entry(NamedTuple):
    pattern: re.Pattern[str]
    operands: tuple[int, ...]
    together: Together
    handler: Handler


_TABLE: list[_Entry] = []


def instruction(
    pattern: str, *operands: int, together: Together = None
) -> Callable[[AnyHandler], AnyHandler]:
    """Register a handler for the opcodes of `pattern`, with any of these numbers of operands.

    A dot in the pattern is a dot, and `<name>` opens a named group, as in `(<type>u32|s32)`. `together` makes
    lanes wait for the whole warp, or for those in the mask that is the last operand.
    """
    compiled = re.compile(pattern.replace(".", r"\.").replace("(<", "(?P<"))

    def register(handler: AnyHandler) -> AnyHandler:
        _TABLE.append(_Entry(compiled, operands, together, handler))
        return handler

    return register


@functools.cache
def _look_up(opcode: str, operands: int) -> tuple[_Entry, dict[str, Any]] | None:
    for entry in _TABLE:
        if operands in entry.operands and (match := entry.pattern.fullmatch(opcode)):
            return entry, match.groupdict()
    return None


def _bind(source: Instruction) -> Op:
    if not (found := _look_up(source.opcode, len(source.operands))):
        raise Fault(Kind.UNKNOWN, f"{source.opcode} with {len(source.operands)} operands").at(source.line)
    entry, fields = found
    members = source.operands[-1] if entry.together == "mask" else ALL_LANES if entry.together else None
    return Op(source.line, source.opcode, source.guard, source.operands, fields, entry.handler, members)


@functools.lru_cache(64)
def bind(kernel: Kernel) -> list[Op]:
    """Every instruction must be known, also one that no thread will reach."""
    code = [_bind(source) for source in kernel.code]
    grouped = [op for op in code if op.opcode.startswith("tcgen05") and "ctas" in op.fields]
    for op in grouped:
        if op.fields["ctas"] != grouped[0].fields["ctas"]:
            raise Fault(Kind.ILLEGAL, "all tcgen05 instructions must have one cta_group").at(op.line)
    return code


@functools.cache
def integer_type(name: str) -> tuple[int, np.dtype]:
    """The width of a PTX type, and the NumPy type that holds its bits or, if it is signed, its value."""
    bits = 1 if name == "pred" else int(name.lstrip("busf"))
    return bits, np.dtype(bool if bits == 1 else f"{'i' if name[0] == 's' else 'u'}{bits // 8}")


def read_as(warp: Warp, operand: Any, name: str) -> np.ndarray:
    bits, dtype = integer_type(name)
    return warp.read(operand, bits).view(dtype)


def as_list(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]
