"""The largest magnitude in C, reduced from threads to warps to one word of global memory.

Magnitudes order as their bits do when read as signed integers, with NaN above infinity and any negative
starting value below zero. So an integer maximum finishes the job, in any order, with the same result.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from gemm_amax_kernels.common import ptx

_MAGNITUDE = 0x7FFFFFFF  # also the bits of a NaN
_INFINITY = 0x7F800000


def include(largest: Float32, values: list[Float32]) -> Float32:
    """A plain `max` would drop a NaN. The tree keeps the instructions independent of each other."""
    level = [largest, *(ptx.compute(Float32, "abs.f32 $0, $1;", value) for value in values)]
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
