"""Integer, bit and floating-point arithmetic, and comparisons."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tools.ptx_interpreter import floats
from tools.ptx_interpreter.faults import require
from tools.ptx_interpreter.instructions.table import as_list, instruction, integer_type, read_as
from tools.ptx_interpreter.warp import LANES, Op, Warp, lane_flags

Function = Callable[..., np.ndarray]

_INTEGER = "(<type>[us](16|32|64))"
_BITS = "(<type>pred|b16|b32|b64)"
_FLOAT = "(<type>f32|f16|bf16)(<pair>x2)?"


def _per_lane(function: Callable[..., int]) -> Function:
    """For rare instructions that are clearest in Python's unbounded integers."""

    def apply(*arrays: np.ndarray) -> np.ndarray:
        results = map(function, *(array.tolist() for array in arrays))
        return np.array([result % 2**64 for result in results], np.uint64)

    return apply


def _high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _per_lane(lambda x, y: x * y >> 8 * a.itemsize)(a, b).astype(a.dtype)


def _permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
    nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(np.stack([a, b], axis=1).view(np.uint8), nibbles & 7, axis=1)
    return np.where(nibbles & 8, (chosen >> 7) * 0xFF, chosen).astype(np.uint8).view(np.uint32)[:, 0]


def _flushing(function: Function) -> Function:
    def flush(values: np.ndarray) -> np.ndarray:
        return np.where(np.abs(values) < 2.0**-126, values * 0, values)

    return lambda values: flush(function(flush(values)))


def _look_up_bits(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8)]
    return functools.reduce(operator.or_, (term * (table >> i & 1) for i, term in enumerate(terms)))


# Opcodes whose sources all have the opcode's type: the number of sources, and the function.
_UNIFORMLY_TYPED: dict[str, tuple[int, Function]] = {
    f"add.{_INTEGER}": (2, np.add),
    f"sub.{_INTEGER}": (2, np.subtract),
    f"mul.lo.{_INTEGER}": (2, np.multiply),
    f"mul.hi.{_INTEGER}": (2, _high),
    f"mad.lo.{_INTEGER}": (3, lambda a, b, c: a * b + c),
    f"mad.hi.{_INTEGER}": (3, lambda a, b, c: _high(a, b) + c),
    f"min.{_INTEGER}": (2, np.minimum),
    f"max.{_INTEGER}": (2, np.maximum),
    "min.relu.(<type>s32)": (2, lambda a, b: np.minimum(a, b).clip(min=0)),
    "max.relu.(<type>s32)": (2, lambda a, b: np.maximum(a, b).clip(min=0)),
    "neg.(<type>s16|s32|s64)": (1, np.negative),
    "abs.(<type>s16|s32|s64)": (1, np.abs),
    f"and.{_BITS}": (2, np.bitwise_and),
    f"or.{_BITS}": (2, np.bitwise_or),
    f"xor.{_BITS}": (2, np.bitwise_xor),
    f"not.{_BITS}": (1, np.invert),
    "popc.(<type>b32|b64)": (1, _per_lane(int.bit_count)),
    "clz.(<type>b32)": (1, _per_lane(lambda a: 32 - a.bit_length())),
    "bfind.(<type>u32)": (1, _per_lane(lambda a: a.bit_length() - 1)),
    "brev.(<type>b32)": (1, _per_lane(lambda a: int(f"{a:032b}"[::-1], 2))),
    "prmt.(<type>b32)": (3, _permute),
    "lop3.(<type>b32)": (4, _look_up_bits),
    "shf.l.wrap.(<type>b32)": (3, _per_lane(lambda a, b, n: (b << 32 | a) << n % 32 >> 32)),
    "shf.r.wrap.(<type>b32)": (3, _per_lane(lambda a, b, n: (b << 32 | a) >> n % 32)),
    "shf.l.clamp.(<type>b32)": (3, _per_lane(lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32)),
    "shf.r.clamp.(<type>b32)": (3, _per_lane(lambda a, b, n: (b << 32 | a) >> min(n, 32))),
}

# The same for floats, which are computed in float64 and then rounded.
_FLOATING: dict[str, tuple[int, Function]] = {
    f"add(.rn)?.{_FLOAT}": (2, np.add),
    f"sub(.rn)?.{_FLOAT}": (2, np.subtract),
    f"mul(.rn)?.{_FLOAT}": (2, np.multiply),
    f"fma.rn.{_FLOAT}": (3, floats.fused_multiply_add),
    f"div.rn.{_FLOAT}": (2, np.divide),
    f"rcp.rn.{_FLOAT}": (1, np.reciprocal),
    # The hardware is a few units in the last place from these.
    "rcp.approx.ftz.(<type>f32)(<pair>)": (1, _flushing(np.reciprocal)),
    "ex2.approx.ftz.(<type>f32)(<pair>)": (1, _flushing(np.exp2)),
    f"sqrt.rn.{_FLOAT}": (1, np.sqrt),
    f"abs.{_FLOAT}": (1, np.abs),
    f"neg.{_FLOAT}": (1, np.negative),
    f"copysign.{_FLOAT}": (2, lambda sign, magnitude: np.copysign(magnitude, sign)),
}

_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _integer(function: Function, warp: Warp, op: Op) -> None:
    result, *sources = op.operands
    warp.write(result, function(*(read_as(warp, source, op.fields["type"]) for source in sources)))


def _read_float(warp: Warp, operand: Any, name: str, pair: bool = False) -> np.ndarray:
    bits, dtype = integer_type(name)
    return floats.decode(warp.read(operand, bits * (1 + pair)).view(dtype), name)


def _floating(function: Function, warp: Warp, op: Op) -> None:
    result, *sources = op.operands
    name, pair = op.fields["type"], bool(op.fields["pair"])
    codes = floats.encode(function(*(_read_float(warp, source, name, pair) for source in sources)), name)
    warp.write(result, codes.view(f"u{codes.nbytes // LANES}"))


for _handler, _table in ((_integer, _UNIFORMLY_TYPED), (_floating, _FLOATING)):
    for _pattern, (_sources, _function) in _table.items():
        instruction(_pattern, 1 + _sources)(functools.partial(_handler, _function))


def _extreme(op: Op, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    keep_nan = bool(op.fields["nan"])
    if op.fields["which"] == "max":
        return floats.maximum(a, b, keep_nan)
    return -floats.maximum(-a, -b, keep_nan)


@instruction(f"(<which>min|max)(<nan>.NaN)?.{_FLOAT}", 3, 4)
def float_extreme(warp: Warp, op: Op) -> None:
    _floating(lambda *values: functools.reduce(functools.partial(_extreme, op), values), warp, op)


@instruction(f"(<which>min|max)(<nan>.NaN)?.xorsign.abs.{_FLOAT}", 3)
def extreme_magnitude(warp: Warp, op: Op) -> None:
    def pick(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        magnitude = _extreme(op, np.abs(a), np.abs(b))
        return np.where(np.signbit(a) ^ np.signbit(b), -magnitude, magnitude)

    _floating(pick, warp, op)


@instruction("(<which>min|max).(<type>[us]16)x2", 3)
def extreme_of_halves(warp: Warp, op: Op) -> None:
    _, dtype = integer_type(op.fields["type"])
    a, b = (np.ascontiguousarray(warp.read(source, 32)).view(dtype) for source in op.operands[1:])
    pick = np.maximum if op.fields["which"] == "max" else np.minimum
    warp.write(op.operands[0], pick(a, b).view(np.uint32))


@instruction(f"(<which>div|rem).{_INTEGER}", 3)
def divide(warp: Warp, op: Op) -> None:
    a, b = (read_as(warp, source, op.fields["type"]) for source in op.operands[1:])
    require(b[lane_flags(warp.lanes)].all(), "a division by zero has no specified result")
    remainder = np.fmod(a, b)
    warp.write(op.operands[0], remainder if op.fields["which"] == "rem" else (a - remainder) // b)


@instruction("mul.wide.(<type>[us](16|32))", 3)
@instruction("mad.wide.(<type>[us](16|32))", 4)
def multiply_wide(warp: Warp, op: Op) -> None:
    result, a, b, *addend = op.operands
    name = op.fields["type"]
    wide = read_as(warp, addend[0] if addend else 0, f"{name[0]}{2 * int(name[1:])}")
    warp.write(result, read_as(warp, a, name).astype(wide.dtype) * read_as(warp, b, name) + wide)


@instruction("sh(<way>l).(<type>b(16|32|64))", 3)
@instruction("sh(<way>r).(<type>[bus](16|32|64))", 3)
def shift(warp: Warp, op: Op) -> None:
    """NumPy, like PTX, shifts everything out when the amount is the width or more."""
    values = read_as(warp, op.operands[1], op.fields["type"])
    amount = np.minimum(warp.read(op.operands[2], 32), 64).astype(values.dtype)
    warp.write(op.operands[0], values << amount if op.fields["way"] == "l" else values >> amount)


@instruction("bfe.(<type>[us](32|64))", 4)
def extract_bits(warp: Warp, op: Op) -> None:
    def extract(value: int, first: int, count: int) -> int:
        field = value >> first & ((1 << count) - 1)
        negative = op.fields["type"][0] == "s" and count and field >> (count - 1)
        return field - (1 << count) if negative else field

    result, source, *place = op.operands
    values = read_as(warp, source, op.fields["type"])
    warp.write(result, _per_lane(extract)(values, *(warp.read(operand, 8) for operand in place)))


@instruction("bfi.(<type>b32|b64)", 5)
def insert_bits(warp: Warp, op: Op) -> None:
    def insert(field: int, value: int, first: int, count: int) -> int:
        mask = ((1 << count) - 1) << first
        return value & ~mask | field << first & mask

    sources = [read_as(warp, operand, op.fields["type"]) for operand in op.operands[1:3]]
    place = [warp.read(operand, 8) for operand in op.operands[3:]]
    warp.write(op.operands[0], _per_lane(insert)(*sources, *place))


@instruction("selp.(<type>[bus](16|32|64)|f32)", 4)
def select(warp: Warp, op: Op) -> None:
    a, b = (read_as(warp, source, op.fields["type"]) for source in op.operands[1:3])
    warp.write(op.operands[0], np.where(warp.read(op.operands[3], 1), a, b))


_THEN = "(.(<logic>and|or|xor))?"


@instruction(f"setp.(<test>eq|ne|lt|le|gt|ge){_THEN}.(<type>[bus](16|32|64))", 3, 4)
@instruction(f"setp.(<test>lo|ls|hi|hs){_THEN}.(<type>u(16|32|64))", 3, 4)
@instruction(f"setp.(<test>eq|ne|lt|le|gt|ge|num|nan)(<unordered>u)?{_THEN}.(<type>f32|f16|bf16)", 3, 4)
def compare(warp: Warp, op: Op) -> None:
    name, test = op.fields["type"], op.fields["test"]
    read = _read_float if name in floats.FORMATS else read_as
    a, b = (read(warp, source, name) for source in op.operands[1:3])
    holds = _COMPARISONS[_UNSIGNED_COMPARISONS.get(test, test)](a, b)
    if op.fields.get("unordered"):
        holds |= _COMPARISONS["nan"](a, b)
    outcomes = [holds, ~holds]
    if logic := op.fields["logic"]:
        outcomes = [_LOGIC[logic](outcome, warp.read(op.operands[3], 1)) for outcome in outcomes]
    for result, outcome in zip(as_list(op.operands[0]), outcomes, strict=False):
        warp.write(result, outcome)
