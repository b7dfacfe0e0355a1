"""The largest magnitude in C, reduced from threads to warps to one word of global memory.

Magnitudes order as their bits do when read as signed integers, with NaN above infinity and any negative
starting value below zero. So an integer maximum finishes the job, in any order, with the same result.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import memory, ptx

_MAGNITUDE = 0x7FFFFFFF  # also the bits of a NaN
_INFINITY = 0x7F800000


def clear(amax: Int64) -> None:
    """For a launch that precedes the GEMM anyway, which saves the caller one. `amax` may be null."""
    is_first = (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] == 0)
    memory.store("global", amax, [Uint32(0)], 4, when=is_first & (amax != 0))


def of(values: list[Float32]) -> Float32:
    """A plain `max` would drop a NaN. The tree keeps the instructions independent of each other."""
    level = [ptx.compute(Float32, "abs.f32 $0, $1;", value) for value in values]
    while len(level) > 1:
        level = [*level[2:], ptx.compute(Float32, "max.NaN.f32 $0, $1, $2;", *level[:2])]
    return level[0]


@cute.jit
def publish(largest: Float32, amax: Int64) -> None:
    """Merge a whole warp's values into `amax`."""
    bits = largest.bitcast(Int32) & _MAGNITUDE
    (bits,) = ptx.fetch([Int32], "redux.sync.max.s32 $0, $1, 0xffffffff;", bits)
    if cute.arch.lane_idx() == 0:
        (old,) = ptx.fetch([Int32], "atom.global.max.s32 $0, [$1], $2;", amax, bits)
        # A NaN with its sign set reads as a negative integer, and has just lost. Put one back.
        ptx.emit("red.global.max.s32 [$0], $1;", amax, Int32(_MAGNITUDE), when=(old & _MAGNITUDE) > _INFINITY)
