"""Weights as float16, for tokens of that type.

NVFP4 fits it. MX scales span 2^254, so they are cut into windows, each as wide as float16 can hold exactly.
The main loops decode the window in which models' weights lie, and take any other block for zeros.
`add_outliers` then adds those blocks, a window at a time, with a float32 factor for each.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, ptx, warp_mma
from gemm_amax_kernels.config.formats import E4M3, E8M0, F16
from gemm_amax_kernels.config.weights import ScaledWeights
from gemm_amax_kernels.formats.decoding import (
    BOTH_HALVES,
    TINY,
    Blocks,
    Code,
    apart,
    as_rows,
    times,
    two_bytes,
)

_NAN_SCALE, _NANS, _MAGNITUDES = 255, 0x7FFF7FFF, 0x7FFF7FFF


class Line(NamedTuple):
    """64 values of K: the unscaled blocks of both rows, their scales, and a way to get some 8 tokens."""

    blocks: Blocks
    codes: list[Uint32]
    tokens: Callable[[int], list[Uint32]]


def scale(weights: ScaledWeights, blocks: Blocks, codes: list[Code]) -> Blocks:
    """As `decoding.scale`."""
    if weights.blocking.scale == E8M0:
        return times(blocks, [_factor(weights, Int32(code.alone())) for code in codes], F16)
    lift = (15 + TINY[F16].exponent - weights.gain_as(F16) << 10) * BOTH_HALVES
    twos = [convert.fp8_to_f16x2(both, E4M3)[0] for both in map(two_bytes, codes[::2], codes[1::2])]
    return times(
        blocks, [each for two in twos for each in apart(convert.multiply_pairs(two, lift, F16))], F16
    )


def _is_inside(weights: ScaledWeights, code: Int32) -> Boolean:
    return Uint32(code - weights.window.first) < weights.window.width


def _factor(weights: ScaledWeights, code: Int32) -> Uint32:
    exponent = code - weights.window.first + weights.window.least_factor
    return ptx.select(_is_inside(weights, code), Uint32((exponent + 15) * (BOTH_HALVES << 10)), Uint32(0))


@cute.jit
def add_outliers(
    weights: Constexpr[ScaledWeights],
    acc: cute.Tensor,
    codes: list[Uint32],
    lines: Constexpr[Callable[[], Iterable[Line]]],
) -> None:
    """If the warp has `codes` outside the window. `lines` is then asked, and must wait for `acc`."""
    if not cute.arch.vote_all_sync(
        functools.reduce(operator.and_, [_is_inside(weights, Int32(each)) for each in codes])
    ):
        _add_lines(weights, acc, lines())


def _add_lines(weights: ScaledWeights, acc: cute.Tensor, lines: Iterable[Line]) -> None:
    for line in lines:
        _add_line(weights, acc, *line)


@cute.jit
def _add_line(
    weights: Constexpr[ScaledWeights],
    acc: cute.Tensor,
    blocks: Blocks,
    codes: list[Uint32],
    tokens: Constexpr[Callable[[int], list[Uint32]]],
) -> None:
    windows = _windows(weights, blocks, codes)
    while windows != 0:
        window = 31 - ptx.compute(Int32, "clz.b32 $0, $1;", windows)
        windows ^= Uint32(1) << Uint32(window)
        _add_window(weights, acc, Line(blocks, codes, tokens), window)
    cute.arch.sync_warp()  # All lanes have read the tokens, before one lets them go.


def _own_window(weights: ScaledWeights) -> int:
    """They are counted from that of byte 0."""
    return -(-weights.window.first // weights.window.width)


def _windows(weights: ScaledWeights, blocks: Blocks, codes: list[Uint32]) -> Uint32:
    """A bit for each other one in which the warp has a block. Zeros, as in padding, have none."""
    (first, width, _), own, found = weights.window, _own_window(weights), Uint32(0)
    for block, code in zip(blocks, codes, strict=True):
        counts = (functools.reduce(operator.or_, block) & _MAGNITUDES != 0) | (code == _NAN_SCALE)
        found |= Uint32(counts) << (code + (own * width - first)) // width
    return ptx.fetch([Uint32], "redux.sync.or.b32 $0, $1, 0xffffffff;", found)[0] & Uint32(
        ~(1 << own) % 2**32
    )


def _add_window(weights: ScaledWeights, acc: cute.Tensor, line: Line, window: Int32) -> None:
    binades = (window - _own_window(weights)) * weights.window.width
    factors = [
        ptx.select(code == _NAN_SCALE, Uint32(_NANS), _factor(weights, Int32(code) - binades))
        for code in line.codes
    ]
    rows = as_rows(times(line.blocks, factors, F16))
    # In two steps, since 2^binades may lie outside float32's range.
    first, second = (((127 + each) << 23).bitcast(Float32) for each in (binades >> 1, (binades + 1) >> 1))
    for eight in range(cute.size(acc) // warp_mma.SUMS):
        for index, total in enumerate(
            warp_mma.multiply(F16, rows, line.tokens(eight)), eight * warp_mma.SUMS
        ):
            acc[index] += convert.multiply(total, first) * second
        if eight % 4 == 3:
            ptx.keep_order(first.bitcast(Uint32))
