"""Moves, and conversions between types and between state spaces."""

import numpy as np

from tools.ptx_interpreter import floats
from tools.ptx_interpreter.faults import Kind, require
from tools.ptx_interpreter.instructions.table import instruction, integer_type, read_as
from tools.ptx_interpreter.memory import PARAMETER_WINDOW, RANK_SHIFT, SHARED_WINDOW
from tools.ptx_interpreter.warp import LANES, Op, Warp, lane_flags

_INTEGER = "[us](8|16|32|64)"
_WINDOWS = {"global": 0, "shared": SHARED_WINDOW, "param": PARAMETER_WINDOW}


@instruction("mov.(<type>pred|[bus](16|32|64)|f32)", 2)
def move(warp: Warp, op: Op) -> None:
    result, source = op.operands
    bits, dtype = integer_type(op.fields["type"])
    if isinstance(source, list):
        parts = [warp.read(part, bits // len(source)) for part in source]
        warp.write(result, np.stack(parts, axis=1).view(dtype)[:, 0])
    elif isinstance(result, list):
        pieces = np.ascontiguousarray(warp.read(source, bits)).view(f"u{bits // 8 // len(result)}")
        for part, values in zip(result, pieces.reshape(LANES, -1).T, strict=True):
            warp.write(part, values.copy())
    else:
        warp.write(result, warp.read(source, bits))


@instruction(f"cvt.(<to>{_INTEGER}).(<source>{_INTEGER})", 2)
def resize_integer(warp: Warp, op: Op) -> None:
    values = read_as(warp, op.operands[1], op.fields["source"])
    warp.write(op.operands[0], values.astype(integer_type(op.fields["to"])[1]))


@instruction("cvt.rn.(<to>f32|f16|bf16).(<source>[us](8|16|32))", 2)
def integer_to_float(warp: Warp, op: Op) -> None:
    values = read_as(warp, op.operands[1], op.fields["source"]).astype(np.float64)
    warp.write(op.operands[0], floats.encode(values, op.fields["to"]))


@instruction("cvt.r(<mode>[nzmp])i.(<to>[us](8|16|32)).f32", 2)
def float_to_integer(warp: Warp, op: Op) -> None:
    rounding = {"n": np.rint, "z": np.trunc, "m": np.floor, "p": np.ceil}[op.fields["mode"]]
    values = np.nan_to_num(rounding(floats.decode(warp.read(op.operands[1], 32), "f32")))
    _, dtype = integer_type(op.fields["to"])
    warp.write(op.operands[0], values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


@instruction("cvt.(<to>f32).(<source>f16|bf16)", 2)
@instruction("cvt.rn(<saturate>.satfinite)?.(<to>f16|bf16).(<source>f32)", 2)
def resize_float(warp: Warp, op: Op) -> None:
    source = op.fields["source"]
    values = floats.decode(read_as(warp, op.operands[1], source), source)
    warp.write(op.operands[0], floats.encode(values, op.fields["to"], bool(op.fields.get("saturate"))))


@instruction("cvt.rn(<saturate>.satfinite)?.(<to>f16|bf16)x2.f32", 3)
@instruction("cvt.rn(<saturate>.satfinite).(<to>e4m3|e5m2|e2m1)x2.f32", 3)
def narrow_pair(warp: Warp, op: Op) -> None:
    """The first source takes the upper half."""
    result, *sources = op.operands
    values = floats.decode(np.stack([warp.read(source, 32) for source in sources]), "f32")
    upper, lower = floats.encode(values, op.fields["to"], bool(op.fields["saturate"])).astype(np.uint32)
    warp.write(result, upper << floats.FORMATS[op.fields["to"]].bits | lower)


@instruction("cvt.rn.satfinite.(<to>e4m3|e5m2)x2.f16x2", 2)
def narrow_halves(warp: Warp, op: Op) -> None:
    halves = np.ascontiguousarray(warp.read(op.operands[1], 32)).view(np.uint16)
    codes = floats.encode(floats.decode(halves, "f16"), op.fields["to"], saturate=True)
    warp.write(op.operands[0], codes.view(np.uint16))


@instruction("cvt.rn.(<to>f16|bf16)x2.(<source>e4m3|e5m2|e2m1)x2", 2)
@instruction("cvt.rn.scaled::n2::ue8m0.(<to>bf16)x2.(<source>e4m3|e5m2|e2m1)x2", 3)
def widen_pair(warp: Warp, op: Op) -> None:
    """Each half is multiplied by the scale in the same place."""
    name = op.fields["source"]
    bits = floats.FORMATS[name].bits
    pair = warp.read(op.operands[1], 2 * bits)
    values = floats.decode(np.stack([pair & ((1 << bits) - 1), pair >> bits], axis=1), name)
    for scales in op.operands[2:]:
        values *= floats.decode(warp.read(scales, 16).copy().view(np.uint8).reshape(LANES, 2), "ue8m0")
    warp.write(op.operands[0], floats.encode(values, op.fields["to"]).view(np.uint32)[:, 0])


@instruction("cvta(<back>.to)?.(<space>global|param|shared)(::cta|::cluster)?.u64", 2)
def convert_address(warp: Warp, op: Op) -> None:
    address, window = warp.read(op.operands[1], 64), np.uint64(_WINDOWS[op.fields["space"]])
    warp.write(op.operands[0], address - window if op.fields["back"] else address + window)


@instruction("mapa(.shared::cluster.u32|.shared::cluster.u64|.u64)", 3)
def map_to_cta(warp: Warp, op: Op) -> None:
    address, rank = warp.read(op.operands[1], 64), warp.read(op.operands[2], 32)
    exists = rank[lane_flags(warp.lanes)] < len(warp.cluster.ctas)
    require(exists.all(), "the cluster has no CTA of that rank", Kind.OUT_OF_BOUNDS)
    warp.write(op.operands[0], address & ~np.uint64(0xFF << RANK_SHIFT) | rank << RANK_SHIFT)
