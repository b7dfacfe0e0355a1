"""MX and NVFP4: a scale byte for each block of 16 or 32 elements along K, stored in atoms.

In the narrow main loop, lane t of a quad takes the t-th 32 elements of each k-tile, which is whole blocks and
a single wide load, and pairs them in the cheapest way. The tokens are in the matching `order`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, tma, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import (
    ATOM_ROWS,
    BF16,
    E2M1,
    E4M3,
    E5M2,
    MXFP4,
    Blocking,
    Number,
    ceil_div,
)
from gemm_amax_kernels.config.weights import TILE_WEIGHTS, ScaledWeights
from gemm_amax_kernels.formats import decoding, scales, squares
from gemm_amax_kernels.formats.interface import Fragment, WeightFormat
from gemm_amax_kernels.formats.order import LANE_K
from gemm_amax_kernels.formats.squares import SQUARE, DecodeArguments, Square

_HALF_PAIRS = LANE_K // 4


class _LaneRow(NamedTuple):
    """A lane's 32 elements as they are stored, and the bytes of their one or two scales."""

    words: list[Uint32]
    codes: Uint32


@dataclass(frozen=True)
class BlockScaled(WeightFormat[tuple[Int32, ...], list[_LaneRow]]):
    weights: ScaledWeights

    decoding_ctas_per_sm: ClassVar[int] = 4
    is_one_n_major_matrix: ClassVar[bool] = False

    def tensor_maps(self, b: Matrix, sizes: Sizes, is_streamed: bool) -> tuple[TensorMap, TensorMap]:
        weights = self.weights
        extents = (Int64(sizes.k) * weights.element.bits // 8, sizes.n, sizes.l)
        return (
            tma.describe(
                b.elements, extents, b.layout.strides, TILE_WEIGHTS, weights.line_bytes, is_streamed
            ),
            tma.describe_scales(b.scales, weights.blocking, sizes.n, sizes, weights.scale_bytes),
        )

    def boxes(self, n: Int32, k_tile: Int32, batch: Int32) -> list[tuple]:
        return [
            (k_tile * self.weights.line_bytes, n, batch),
            (k_tile * (self.weights.scale_bytes // tma.RUN_UNIT), n // ATOM_ROWS, batch),
        ]

    def thread_rows(self, warp: Int32) -> tuple[Int32, Int32]:
        row = 16 * warp + wgmma.first_of_thread()[0]
        return row, row + 8

    def find_offsets(self, warp: Int32) -> tuple[Int32, ...]:
        """Of the lane's first elements in its upper row, and of their scales.

        Through a shuffle, or where registers are short the compiler would work them out again in each k-tile.
        """
        line_bytes, lane, row = self.weights.line_bytes, cute.arch.lane_idx(), self.thread_rows(warp)[0]
        of_elements = memory.swizzled(row, (lane & 3) * (line_bytes // 4), line_bytes)
        of_scales = memory.scale_offset(row, (lane & 3) * (LANE_K // self.weights.blocking.size))
        return tuple(cute.arch.shuffle_sync(offset, lane) for offset in (of_elements, of_scales))

    def read(
        self, elements: Int32, scales: Int32, k_left: Int32, offsets: tuple[Int32, ...]
    ) -> list[_LaneRow]:
        # Past K the elements are zeros, but their scales are padding and may be NaN.
        is_inside, line_bytes, rows = (
            (cute.arch.lane_idx() & 3) * LANE_K < k_left,
            self.weights.line_bytes,
            [],
        )
        for lower in (0, 8):  # eight rows on, the swizzle repeats
            words = []
            for byte in range(0, line_bytes // 4, CHUNK_BYTES):
                words += memory.load(
                    "shared", elements + (offsets[0] ^ byte) + lower * line_bytes, CHUNK_BYTES
                )
            address = scales + offsets[1] + memory.scale_offset(lower, 0)
            codes = memory.load("shared", address, LANE_K // self.weights.blocking.size, when=is_inside)
            rows.append(_LaneRow(words, *codes))
        return rows

    def decode(
        self, loaded: list[_LaneRow], operand: Number, has_spare_registers: bool
    ) -> Iterator[Fragment]:
        """Scaling MXFP4 takes a branch. So where the registers allow, its halves are decoded together."""
        together = self.weights.blocking == MXFP4 and has_spare_registers
        for halves in [(0, 1)] if together else [(0,), (1,)]:
            decoded = self._decode_halves(loaded, halves)
            for first in range(0, len(decoded[0]), _HALF_PAIRS):
                yield [pairs[first : first + _HALF_PAIRS] for pairs in decoded]

    def _decode_halves(self, rows: list[_LaneRow], halves: tuple[int, ...]) -> list[list[Uint32]]:
        count, blocks = len(rows[0].words) // 2, LANE_K // self.weights.blocking.size
        words = [row.words[halves[0] * count : (halves[-1] + 1) * count] for row in rows]
        codes = [decoding.Code(row.codes, halves[0] % blocks, blocks) for row in rows]
        if self.weights.element == E2M1:
            pairs = [[pair for word in each for pair in decoding.tiny_pairs(word)] for each in words]
        else:
            pairs = [convert.to_bf16x2(each, self.weights.element) for each in words]
        return decoding.scale(self.weights, pairs, codes)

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
