"""MX and NVFP4: a scale byte for each block of 16 or 32 elements along K, stored in atoms.

In the narrow main loop, lane t of a quad takes the t-th 32 elements of each k-tile, which is whole blocks and
a single wide load, and pairs them in the cheapest way. The tokens are in the matching `order`.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, tma, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import (
    ATOM_ROWS,
    BF16,
    E2M1,
    E4M3,
    E5M2,
    F16,
    MXFP4,
    Blocking,
    Number,
    ceil_div,
)
from gemm_amax_kernels.config.weights import TILE_WEIGHTS, ScaledWeights
from gemm_amax_kernels.formats import decoding, float16, scales, squares
from gemm_amax_kernels.formats.interface import Decoding, Fragment, Tokens, WeightFormat
from gemm_amax_kernels.formats.order import LANE_K
from gemm_amax_kernels.formats.squares import SQUARE, DecodeArguments, Square
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_HALF_PAIRS = LANE_K // 4
_Offsets = list[tuple[Int32, ...]]  # in the upper row, and in the lower unless that is eight on


class LaneRow(NamedTuple):
    """A lane's 32 elements as they are stored, and the bytes of their one or two scales."""

    words: list[Uint32]
    codes: Uint32


def words_of(rows: list[LaneRow], halves: tuple[int, ...]) -> list[list[Uint32]]:
    count = len(rows[0].words) // 2
    return [row.words[halves[0] * count : (halves[-1] + 1) * count] for row in rows]


@dataclass(frozen=True)
class BlockScaled(WeightFormat[_Offsets, list[LaneRow]]):
    weights: ScaledWeights

    @property
    def _lane_blocks(self) -> int:
        return LANE_K // self.weights.blocking.size

    @property
    def _lane_scale_bytes(self) -> int:
        return self.weights.blocking.scale_bytes(LANE_K)

    def tensor_maps(self, b: Matrix, sizes: Sizes, is_streamed: bool) -> tuple[TensorMap, TensorMap]:
        weights = self.weights
        extents = (Int64(sizes.k) * weights.element.bits // 8, sizes.n, sizes.l)
        return (
            tma.describe(
                b.elements, extents, b.layout.strides, TILE_WEIGHTS, weights.line_bytes, is_streamed
            ),
            tma.describe_scales(b.scales, weights.blocking, sizes.n, sizes, weights.scale_bytes),
        )

    def boxes(self, tile: WorkTile, k_tile: Int32, sizes: Sizes) -> list[tuple]:
        return [
            (k_tile * self.weights.line_bytes, tile.n, tile.batch),
            (k_tile * (self.weights.scale_bytes // tma.RUN_UNIT), tile.n // ATOM_ROWS, tile.batch),
        ]

    def thread_rows(self, warp: Int32) -> tuple[Int32, Int32]:
        row = 16 * warp + wgmma.first_of_thread()[0]
        return row, row + 8

    def find_offsets(self, warp: Int32) -> _Offsets:
        """Eight rows on, the swizzle repeats. So the upper row's serve both, which spares registers."""
        return [self.offsets_in_row(self.thread_rows(warp)[0])]

    def offsets_in_row(self, row: Int32) -> tuple[Int32, ...]:
        """Of the lane's first elements, and of their scales.

        Through a shuffle, or where registers are short the compiler would work them out again in each k-tile.
        """
        line_bytes, lane = self.weights.line_bytes, cute.arch.lane_idx()
        of_elements = memory.swizzled(row, (lane & 3) * (line_bytes // 4), line_bytes)
        of_scales = memory.scale_offset(row, (lane & 3) * self._lane_blocks)
        return tuple(cute.arch.shuffle_sync(offset, lane) for offset in (of_elements, of_scales))

    def read(self, elements: Int32, scales: Int32, k_left: Int32, offsets: _Offsets) -> list[LaneRow]:
        # Past K the elements are zeros, but their scales are padding and may be NaN.
        is_inside, rows = (cute.arch.lane_idx() & 3) * LANE_K < k_left, []
        for (of_elements, of_scales), later in zip(offsets * 2, (0, 8 * (len(offsets) == 1)), strict=False):
            words = []
            for byte in range(0, self.weights.line_bytes // 4, CHUNK_BYTES):
                address = elements + (of_elements ^ byte) + later * self.weights.line_bytes
                words += memory.load("shared", address, CHUNK_BYTES)
            address = scales + of_scales + memory.scale_offset(later, 0)
            rows.append(
                LaneRow(words, *memory.load("shared", address, self._lane_scale_bytes, when=is_inside))
            )
        return rows

    def locate(self, b: Matrix, sizes: Sizes, row: Int32, batch: Int32) -> tuple[Int64, Int64]:
        k, size = (cute.arch.lane_idx() & 3) * LANE_K, self.weights.blocking.size
        elements = memory.line_address(b.elements, b.layout.strides, row, batch)
        blocks = Int32(Uint32(sizes.k + size - 1) // size) * self.weights.blocking.scale_bytes(size)
        scales = memory.scale_address(b.scales, sizes.n, blocks, row, k >> size.bit_length() - 1, batch)
        return elements + Int64(k * self.weights.bits >> 3), scales

    def fetch(self, row: tuple[Int64, Int64], k_tile: Int32, exists: Boolean) -> LaneRow:
        """The elements are read once, so they must not push the tokens out of L1."""
        steps, words = (self.weights.line_bytes, self.weights.scale_bytes), []
        elements, scales = (
            start + Int64(Uint32(k_tile)) * step for start, step in zip(row, steps, strict=True)
        )
        for byte in range(0, self.weights.line_bytes // 4, CHUNK_BYTES):
            words += memory.load("global.L1::evict_first.L2::128B", elements + byte, CHUNK_BYTES, exists)
        return LaneRow(words, *memory.load("global", scales, self._lane_scale_bytes, exists))

    def has_small_scales(self, rows: list[LaneRow]) -> Boolean:
        if decoding.has_converter(self.weights, BF16):  # to which all scales are alike
            return Boolean(True)
        return decoding.has_small_scales([row.codes for row in rows], self._lane_blocks)

    def decode(self, loaded: list[LaneRow], operand: Number, how: Decoding) -> Iterator[Fragment]:
        together = self.weights.blocking == MXFP4 and how is Decoding.TOGETHER
        in_bfloat16 = functools.partial(decoding.scale, are_small=how is Decoding.SMALL_SCALES)
        scale = float16.scale if operand == F16 else in_bfloat16
        for halves in [(0, 1)] if together else [(0,), (1,)]:
            if decoding.has_converter(self.weights, operand):
                decoded = decoding.converted(
                    self.weights, words_of(loaded, halves), self._codes(loaded, halves[0])
                )
            else:
                pairs = self._pairs(words_of(loaded, halves), operand)
                decoded = scale(self.weights, pairs, self._codes(loaded, halves[0]))
            for first in range(0, len(decoded[0]), _HALF_PAIRS):
                yield [pairs[first : first + _HALF_PAIRS] for pairs in decoded]

    def _codes(self, rows: list[LaneRow], half: int) -> list[decoding.Code]:
        return [decoding.Code(row.codes, half % self._lane_blocks, self._lane_blocks) for row in rows]

    def _pairs(self, words: list[list[Uint32]], operand: Number) -> decoding.Blocks:
        element = self.weights.element
        if element == E2M1:
            return [[pair for word in each for pair in decoding.tiny_pairs(word, operand)] for each in words]
        return [
            [pair for word in each for pair in decoding.fp8_pairs(word, element, operand)] for each in words
        ]

    def add_outliers(self, loaded: list[LaneRow], operand: Number, acc: cute.Tensor, tokens: Tokens) -> None:
        def lines() -> Iterator[float16.Line]:
            for half in (0, 1):
                codes = [ptx.afresh(each.alone()) for each in self._codes(loaded, half)]
                words = [list(map(ptx.afresh, each)) for each in words_of(loaded, (half,))]
                yield float16.Line(self._pairs(words, F16), codes, tokens(half))

        if self.weights.has_outliers(operand):
            float16.add_outliers(self.weights, acc, [row.codes for row in loaded], lines)

    def scales_at(self, address: Int64, group: Int32) -> tuple[Int64]:
        return (address,)

    def decode_square(self, matrix: DecodeArguments, k: Int32, square: Square, output: Number) -> None:
        assert output == BF16, "no other 16-bit type has the range"
        _decode_square(self.weights.blocking, matrix, k, square)


@cute.jit
def _decode_square(blocking: Constexpr[Blocking], matrix: DecodeArguments, k: Int32, square: Square) -> None:
    """fp8's layout and flavour are learnt at run time. All loads are in flight before the first is used."""
    if cutlass.const_expr(blocking.bits == 4):
        _scale_square(blocking, E2M1, matrix, k, square, squares.load_rows(matrix, square, 4))
    else:
        words = cute.make_rmem_tensor(SQUARE * SQUARE // 4, Uint32)
        if matrix.layout.k_major:
            _fill(words, squares.load_rows(matrix, square, 8))
        else:
            _fill(words, squares.load_columns(matrix, k, square))
        if matrix.layout.is_e5m2:
            _scale_square(blocking, E5M2, matrix, k, square, words)
        else:
            _scale_square(blocking, E4M3, matrix, k, square, words)


def _fill(registers: cute.Tensor, words: list[Uint32]) -> None:
    for index, word in enumerate(words):
        registers[index] = word


def _scale_square(
    blocking: Blocking,
    element: Number,
    matrix: DecodeArguments,
    k: Int32,
    square: Square,
    words: cute.Tensor | list[Uint32],
) -> None:
    # The scales of 8 rows lie in one atom, 16 bytes apart, whether or not all the rows exist.
    blocks, block, count = ceil_div(k, blocking.size), square.k // blocking.size, element.bits // 4
    first = memory.scale_address(matrix.scales[0], matrix.rows, blocks, square.row, block, square.batch)
    codes = [memory.load("global.nc", first + 16 * row, 1)[0] for row in range(SQUARE)]

    def decode(row: int) -> list[Uint32]:
        pairs = convert.to_bf16x2([words[count * row + word] for word in range(count)], element)
        return scales.apply(pairs, codes[row], blocking.scale)

    squares.store_rows(matrix, square, map(decode, range(SQUARE)))
