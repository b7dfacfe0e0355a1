"""A block-scaled weight read the other way, for dY·W: the sum runs down its stored rows, and blocks along N.

A stage is the same box of 128 × 128 elements as in the forward product. A transposing `ldmatrix` hands a lane
16 bits of two neighbouring rows, so the halves of a word are the pair of k that an MMA expects:

    fp8    ┃ k + 1: n + 1 │ n ┃ k: n + 1 │ n ┃                            a chunk has a warp's 16 columns
    fp4    ┃ k + 1: n + 3 │ n + 2 │ n + 1 │ n ┃ k: the same ┃             two warps share a chunk

Every pair has two scales of its own, but all the lanes whose columns lie in one block need the same ones. So
those lanes share the work of decoding them, and fetch the factors from each other.

An expert's rows need not start an atom. So a stage has two rows of atoms, and its own start inside the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, tma, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS, BF16, E2M1, E4M3, F32, Number
from gemm_amax_kernels.config.weights import TILE_K, TILE_WEIGHTS, TransposedWeights
from gemm_amax_kernels.formats import decoding
from gemm_amax_kernels.formats.interface import Decoding, Fragment, WeightFormat
from gemm_amax_kernels.scheduler.work_tile import WorkTile

HALF_K = TILE_K // 2
_PAIRS = HALF_K // 8  # of a thread, in each of its rows
_SCALE_OF_TWO, _NAN_SCALE = 128, 255  # as E8M0


class Offsets(NamedTuple):
    warp: Int32
    first_row: Int32  # of a k-tile, in its stage's atoms


class Half(NamedTuple):
    """Of 64 rows: the lane's word of every 8, and both scales of each pair that it decodes for its block."""

    words: list[Uint32]
    codes: list[Uint32]


def first_row(group: Int32, k: Int32) -> Int32:
    return group * k & (ATOM_ROWS - 1)


@dataclass(frozen=True)
class Transposed(WeightFormat[Offsets, list[Half]]):
    weights: TransposedWeights

    @property
    def _lanes_in_a_block(self) -> int:
        """A warp's fp4 lies in 32 columns."""
        return min(self.weights.blocking.size, 32)

    def tensor_maps(
        self, b: Matrix, sizes: Sizes, is_streamed: bool, rows: int = TILE_K
    ) -> tuple[TensorMap, TensorMap]:
        """Each expert's elements are a matrix, so that zeros follow them, and not the next one's."""
        weights, stored = self.weights, Sizes(sizes.m, sizes.k, sizes.n, sizes.l).as_one_matrix()
        extents = (Int64(sizes.n) * weights.bits // 8, sizes.k, sizes.l)
        return (
            tma.describe(b.elements, extents, b.layout.strides, rows, weights.line_bytes, is_streamed),
            tma.describe_scales(b.scales, weights.blocking, stored.n, stored, weights.run_bytes, box_lines=2),
        )

    def boxes(self, tile: WorkTile, k_tile: Int32, sizes: Sizes, half: Int32 | int = 0) -> list[tuple]:
        across = Int32(Uint32(tile.n) // TILE_WEIGHTS)
        atom_row = Int32(Uint32(tile.group * sizes.k) // ATOM_ROWS) + k_tile
        return [
            (across * self.weights.line_bytes, k_tile * TILE_K + half * HALF_K, tile.group),
            (across * (self.weights.run_bytes // tma.RUN_UNIT), atom_row, 0),
        ]

    def thread_rows(self, warp: Int32) -> tuple[Int32, Int32]:
        quad = wgmma.first_of_thread()[0]
        is_fp4 = self.weights.element == E2M1
        row = 32 * (warp >> 1) + 4 * quad + 2 * (warp & 1) if is_fp4 else 16 * warp + 2 * quad
        return row, row + 1

    def find_offsets(self, warp: Int32) -> Offsets:
        return Offsets(warp, Int32(0))

    def in_tile(self, offsets: Offsets, tile: WorkTile, sizes: Sizes) -> Offsets:
        return offsets._replace(first_row=first_row(tile.group, sizes.k))

    def read(self, elements: Int32, scales: Int32, k_left: Int32, offsets: Offsets) -> list[Half]:
        later = HALF_K * self.weights.line_bytes
        return [
            self.read_half(elements + half * later, scales, half, k_left - half * HALF_K, offsets)
            for half in (0, 1)
        ]

    def read_half(self, elements: Int32, scales: Int32, half: int, k_left: Int32, offsets: Offsets) -> Half:
        """`elements` and `k_left` count from that half of the k-tile."""
        weights, lane, warp = self.weights, cute.arch.lane_idx(), offsets.warp
        chunk = warp >> 1 if weights.element == E2M1 else warp
        first = elements + memory.swizzled(lane, chunk * CHUNK_BYTES, weights.line_bytes)
        addresses = (first + row * weights.line_bytes for row in (0, 32))
        words = [word for address in addresses for word in memory.load_matrices(address, transposed=True)]
        if weights.element == E2M1:
            words = [word >> Uint32(8 * (warp & 1)) for word in words]
        return Half(words, self._read_scales(scales, offsets.first_row + half * HALF_K, k_left, warp))

    def _read_scales(self, scales: Int32, start: Int32, k_left: Int32, warp: Int32) -> list[Uint32]:
        """Past K the elements are zeros, but their scales may be the next expert's, and NaN."""
        blocking, lanes, codes = self.weights.blocking, self._lanes_in_a_block, []
        size = blocking.scale.bits // 8
        block = Int32(Uint32(self.thread_rows(warp)[0]) // blocking.size) * size
        for later in (first + odd for first in range(0, HALF_K, 2 * lanes) for odd in (0, 1)):
            k = 2 * (cute.arch.lane_idx() & (lanes - 1)) + later
            row = start + k
            offset = Int32(Uint32(row) // ATOM_ROWS) * self.weights.run_bytes + memory.scale_offset(
                row, block
            )
            codes += memory.load("shared", scales + offset, size, when=k < k_left)
        return codes

    def decode(self, loaded: list[Half], operand: Number, how: Decoding) -> Iterator[Fragment]:
        return map(self.decode_half, loaded)

    def decode_half(self, half: Half) -> Fragment:
        """Into bfloat16. The results lack `weights.gain`."""
        weights = self.weights
        if weights.element == E2M1:
            pairs = [decoding.tiny_pairs(word, BF16)[:2] for word in half.words]
            rows = [[both[side] for both in pairs] for side in (0, 1)]
            if weights.has_a_branch(BF16):
                return _scale_tiny_pairs(self, rows, half.codes)
            return self.scale(rows, half.codes, decoding.TINY[BF16].exponent - weights.gain)
        words = [convert.permute(word, word, 0x3120) for word in half.words]  # a row to each half
        if weights.blocking.scale == F32:
            return self._scale_in_float32(words, half.codes)
        pairs = [convert.to_bf16x2([word], weights.element) for word in words]
        return self.scale([[both[side] for both in pairs] for side in (0, 1)], half.codes)

    def _fetch(self, decoded: list[Uint32]) -> list[Uint32]:
        """For each of the thread's pairs, what a lane of its block has `decoded`."""
        lanes = self._lanes_in_a_block
        first = cute.arch.lane_idx() & (32 - lanes + 3)
        places = (divmod(4 * pair, lanes) for pair in range(_PAIRS))
        return [cute.arch.shuffle_sync(decoded[index], first + later) for index, later in places]

    def scale(self, rows: Fragment, codes: list[Uint32], lift: int = 0) -> Fragment:
        """By the scales, and by 2^`lift`."""
        each = [convert.scale_to_bf16x2(code, self.weights.blocking.scale) for code in codes]
        twos = [convert.permute(even, odd, 0x5410) for even, odd in zip(each[::2], each[1::2], strict=True)]
        if lift:
            twos = [convert.multiply_bf16x2(two, (127 + lift << 7) * decoding.BOTH_HALVES) for two in twos]
        factors = self._fetch(twos)
        return [list(map(convert.multiply_bf16x2, row, factors)) for row in rows]

    def _scale_in_float32(self, words: list[Uint32], scales: list[Uint32]) -> Fragment:
        """These scales change along k, and cannot wait for the sums. So it rounds, as `dequantize` does."""
        rows: Fragment = [[], []]
        for word, *factors in zip(words, self._fetch(scales[:1]), self._fetch(scales[1:]), strict=True):
            values = map(convert.multiply, convert.widen([word], E4M3), 2 * convert.widen(factors, F32))
            for row, pair in zip(rows, convert.narrow(list(values), BF16), strict=True):
                row.append(pair)
        return rows


@cute.jit
def _scale_tiny_pairs(format: Constexpr[Transposed], rows: Fragment, codes: list[Uint32]) -> Fragment:
    """Times 2^126, a scale above 2 would be no bfloat16. Those are rare in weights, and take two factors."""
    rows = format.scale(
        rows, [cutlass.min(code, _SCALE_OF_TWO) for code in codes], decoding.TINY[BF16].exponent
    )
    if not decoding.has_small_scales(codes, 1):
        rows = format.scale(rows, [_excess(code) for code in codes])
    return rows


def _excess(code: Uint32) -> Uint32:
    """The scale over 2, if that is more than 1."""
    return ptx.select(code == _NAN_SCALE, code, cutlass.max(code, _SCALE_OF_TWO) - 1)
