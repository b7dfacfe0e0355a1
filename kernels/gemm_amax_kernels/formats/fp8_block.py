"""FP8 with a float32 scale for each k-tile of a row. It lies as MXFP8 does, with one scale in place of four.

The narrow and the GEMV loop decode the bare elements, and `promote` each k-tile's sums. The wide loop has no
registers for those. It takes a scale's `exponent` for an MXFP8 scale, and keeps its sums in units of the
rest, the `fraction`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Uint32

from gemm_amax_kernels.arch import convert, ptx, wgmma
from gemm_amax_kernels.config.formats import Number
from gemm_amax_kernels.formats.block_scaled import BlockScaled, LaneRow, words_of
from gemm_amax_kernels.formats.interface import Decoding, Fragment

_MANTISSA_BITS, _EXPONENT, _ONE = 23, 0x7F800000, 0x3F800000


@dataclass(frozen=True)
class Fp8Block(BlockScaled):
    def decode(self, loaded: list[LaneRow], operand: Number, how: Decoding) -> Iterator[Fragment]:
        for half in (0, 1):
            yield self._pairs(words_of(loaded, (half,)), operand)


def row_scales(loaded: list[LaneRow]) -> list[Float32]:
    return [row.codes.bitcast(Float32) for row in loaded]


def promote(
    acc: cute.Tensor,
    partial: cute.Tensor,
    rows: list[Float32],
    columns: Callable[[int], Float32] | None = None,
) -> None:
    """Add `partial` times the scales of its rows, and any of its `columns`, from the thread's first on."""
    for index in range(cute.size(acc)):
        row, column = wgmma.offset(index)
        factor = convert.multiply(rows[row // 8], columns(column)) if columns else rows[row // 8]
        acc[index] = _fma(partial[index], factor, acc[index])


def exponent(scale: Uint32) -> Uint32:
    """As an E8M0 byte. So a scale below 2^-126 counts as one between that and its half."""
    return (scale & _EXPONENT) >> _MANTISSA_BITS


def fraction(scale: Uint32) -> Float32:
    """From 1 up to 2, with its sign."""
    return (scale & Uint32(~_EXPONENT % 2**32) | _ONE).bitcast(Float32)


def ratio(top: Float32, bottom: Float32) -> Float32:
    """Of two fractions. A division would call a function, around which ptxas runs MMAs one by one."""
    inverse = ptx.compute(Float32, "rcp.approx.ftz.f32 $0, $1;", bottom)
    guess = convert.multiply(top, inverse)
    return _fma(_fma(-bottom, guess, top), inverse, guess)


def _fma(left: Float32, right: Float32, addend: Float32) -> Float32:
    return ptx.compute(Float32, "fma.rn.f32 $0, $1, $2, $3;", left, right, addend)
