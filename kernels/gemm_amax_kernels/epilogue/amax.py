"""The largest magnitude in C, reduced from threads to warps to one word of global memory.

Magnitudes order as their bits do when read as signed integers, with NaN above infinity and any negative
starting value below zero. So an integer maximum finishes the job, in any order, with the same result.
An amax that nobody wants has a null address.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.formats import Number

_MAGNITUDE = 0x7FFFFFFF  # also the bits of a NaN
_INFINITY = 0x7F800000


def prepare(amax: Int64, fresh: Int32) -> None:
    """For a launch that precedes the GEMM anyway. It clears a `fresh` amax, and makes any NaN positive."""
    is_first = (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] == 0) & (amax != 0)
    (old,) = memory.load("global", amax, 4, when=is_first & (fresh == 0))
    is_nan = (old & _MAGNITUDE) > _INFINITY
    memory.store("global", amax, [old & _MAGNITUDE], 4, when=is_first & ((fresh != 0) | is_nan))


def of(values: list[Float32]) -> Float32:
    """A plain `max` would drop a NaN. The tree keeps the instructions independent of each other."""
    level = [ptx.compute(Float32, "abs.f32 $0, $1;", value) for value in values]
    while len(level) > 1:
        level = [*level[2:], convert.at_least(*level[:2])]
    return level[0]


def of_halves(words: Sequence[Uint32], number: Number) -> list[Float32]:
    """The largest magnitude among the low halves of 16-bit pairs, and among the high ones."""
    level = list(words)
    while len(level) > 1:
        level = [
            *level[2:],
            ptx.compute(Uint32, f"max.NaN.xorsign.abs.{number.name}x2 $0, $1, $2;", *level[:2]),
        ]
    return convert.widen([level[0] & 0x7FFF7FFF], number)


def of_warp(largest: Float32) -> Int32:
    return ptx.fetch([Int32], "redux.sync.max.s32 $0, $1, 0xffffffff;", largest.bitcast(Int32) & _MAGNITUDE)[
        0
    ]


def publish_prepared(largest: Float32, amax: Int64) -> None:
    """Merge a whole warp's values into an amax that `prepare` has seen."""
    wanted = (cute.arch.lane_idx() == 0) & (amax != 0)
    ptx.emit("red.global.max.s32 [$0], $1;", amax, of_warp(largest), when=wanted)


@cute.jit
def publish(largest: Float32, amax: Int64) -> None:
    """Merge a whole warp's values into any amax."""
    bits = of_warp(largest)
    if (cute.arch.lane_idx() == 0) & (amax != 0):
        (old,) = ptx.fetch([Int32], "atom.global.max.s32 $0, [$1], $2;", amax, bits)
        # A NaN with its sign set reads as a negative integer, and has just lost. Put one back.
        ptx.emit("red.global.max.s32 [$0], $1;", amax, Int32(_MAGNITUDE), when=(old & _MAGNITUDE) > _INFINITY)
