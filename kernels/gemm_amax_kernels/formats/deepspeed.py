"""DeepSpeed's (K, N) fp8 weights, with a float32 scale for each group of consecutive bytes.

In the narrow main loop, a transposing `ldmatrix` takes the bytes of two neighbouring n for one 16-bit value,
and hands a lane two k of each. Those n serve as its upper and lower row. Groups are multiples of 16, so a
warp's 16 n share one scale at each k. Elements are scaled in float32, and then rounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, tma, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import BF16, E4M3, F16, F32, Number, WeightByte
from gemm_amax_kernels.config.weights import GROUP_GRANULE, TILE_K, TILE_WEIGHTS, DeepSpeedWeights
from gemm_amax_kernels.formats import squares
from gemm_amax_kernels.formats.interface import Decoding, Fragment, ScaleGather, WeightFormat
from gemm_amax_kernels.formats.squares import SQUARE, DecodeArguments, Square
from gemm_amax_kernels.scheduler.static import divide
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_WARPS = TILE_WEIGHTS // GROUP_GRANULE  # that consume a stage
_K_PER_COPY = 32 // _WARPS
_SCALE_PITCH = DeepSpeedWeights.scale_pitch
_EXPONENT_GAP = (127 - 7) << 7  # between the biases of bfloat16 and of DeepSpeed's byte
_FLOAT16_GAIN = 2.0 ** (15 - 7)  # the same for float16, whose subnormals are then the byte's
_SIGNS = 0x80008000


class _Scales(NamedTuple):
    address: Int64
    group: Int32

    def of(self, k: Int32, n: Int32, columns: Int32) -> Int64:
        """Where an element's scale is. Counting granules keeps the division in 32 bits."""
        granule = Uint32(k) * (Uint32(columns) // GROUP_GRANULE) + Uint32(n) // GROUP_GRANULE
        return self.address + 4 * Int64(granule // (Uint32(self.group) // GROUP_GRANULE))


class _Loaded(NamedTuple):
    words: list[Uint32]  # each with two k of both rows
    scales: Int32  # the address of the first two


@dataclass(frozen=True)
class DeepSpeed(WeightFormat[Int32, _Loaded]):
    weights: DeepSpeedWeights

    decoding_ctas_per_sm: ClassVar[int] = 2
    is_one_n_major_matrix: ClassVar[bool] = True

    def tensor_maps(self, b: Matrix, sizes: Sizes, is_streamed: bool) -> tuple[TensorMap, TensorMap]:
        """The scales need none."""
        extents = (sizes.n, sizes.k, sizes.l)
        elements = tma.describe(b.elements, extents, b.layout.strides, TILE_K, streamed=is_streamed)
        return elements, elements

    def boxes(self, tile: WorkTile, k_tile: Int32, sizes: Sizes) -> list[tuple]:
        return [(tile.n, k_tile * TILE_K, tile.batch)]

    def scale_gather(self, b: Matrix, sizes: Sizes, group: Int32, n: Int32) -> ScaleGather:
        first_k, warp = divide(cute.arch.lane_idx(), _WARPS)
        # Columns past N are not stored, so any scale will do for them.
        own_n = cutlass.min(n + warp * GROUP_GRANULE, sizes.n - GROUP_GRANULE)
        return _Gather(_Scales(b.scales, group), sizes, warp, first_k, own_n, *divide(sizes.n, group))

    def thread_rows(self, warp: Int32) -> tuple[Int32, Int32]:
        row = GROUP_GRANULE * warp + 2 * wgmma.first_of_thread()[0]
        return row, row + 1

    def find_offsets(self, warp: Int32) -> Int32:
        return warp

    def read(self, elements: Int32, scales: Int32, k_left: Int32, warp: Int32) -> _Loaded:
        first = elements + memory.swizzled(cute.arch.lane_idx(), warp * GROUP_GRANULE)
        addresses = (first + k * memory.LINE_BYTES for k in range(0, TILE_K, 32))
        words = [word for address in addresses for word in memory.load_matrices(address, transposed=True)]
        return _Loaded(words, scales + warp * _SCALE_PITCH + 4 * wgmma.first_of_thread()[1])

    def decode(self, loaded: _Loaded, operand: Number, how: Decoding) -> Iterator[Fragment]:
        count = len(loaded.words) // 2
        for first in (0, count):
            rows: Fragment = [[], []]
            for index in range(first, first + count):
                values = _widen(loaded.words[index], self.weights.byte)
                factors = convert.widen(memory.load("shared", loaded.scales + 4 * 8 * index, 8), F32)
                for row, pairs in enumerate(rows):
                    pairs += convert.narrow(list(map(convert.multiply, values[row::2], factors)), operand)
            yield rows

    def scales_at(self, address: Int64, group: Int32) -> _Scales:
        return _Scales(address, group)

    def decode_square(self, matrix: DecodeArguments, k: Int32, square: Square, output: Number) -> None:
        ks = (square.k + later for later in range(SQUARE))
        rows = zip(*(self._scale_line(matrix, each, square.row, each < k) for each in ks), strict=True)
        squares.store_rows(matrix, square, (convert.narrow(list(row), output) for row in rows))

    def _scale_line(self, matrix: DecodeArguments, k: Int32, n: Int32, exists: Boolean) -> list[Float32]:
        """Eight values at one k, which share a scale."""
        first = matrix.elements + Int64(k) * Int64(matrix.rows) + Int64(n)
        words = memory.load("global.nc", first, SQUARE, exists)
        (scale,) = memory.load("global.nc", _Scales(*matrix.scales).of(k, n, matrix.rows), 4, exists)
        values = (value for word in words for value in _widen(word, self.weights.byte))
        return [convert.multiply(value, scale.bitcast(Float32)) for value in values]


class _Gather(NamedTuple):
    """Lane i copies the scales of consumer warp i % 8, at every fourth k."""

    scales: _Scales
    sizes: Sizes
    warp: Int32
    first_k: Int32
    n: Int32
    groups_per_row: Int32
    straddling: Int32  # the columns that whole groups leave over

    def copy(self, scales: Int32, k: Int32) -> None:
        _copy_k_tile(self, scales + self.warp * _SCALE_PITCH + 4 * self.first_k, k)


@cute.jit
def _copy_k_tile(gather: _Gather, target: Int32, start: Int32) -> None:
    """The usual case has a stride, which spares a division for each copy."""
    sizes = gather.sizes
    if (gather.straddling == 0) & (start + TILE_K <= sizes.k):
        source = gather.scales.of(start + gather.first_k, gather.n, sizes.n)
        for k in cutlass.range_constexpr(0, TILE_K, _K_PER_COPY):
            _copy_word(target + 4 * k, source + Int64(4 * gather.groups_per_row) * k, Int32(4))
    else:
        for later in cutlass.range(0, TILE_K, _K_PER_COPY, unroll=4):
            at = start + gather.first_k + later
            address = gather.scales.of(cutlass.min(at, sizes.k - 1), gather.n, sizes.n)
            _copy_word(target + 4 * later, address, ptx.select(at < sizes.k, Int32(4), Int32(0)))


def _copy_word(target: Int32, source: Int64, size: Int32) -> None:
    """With a `size` of 0 it writes a zero."""
    ptx.emit("cp.async.ca.shared.global [$0], [$1], 4, $2;", target, source, size)


def _widen(word: Uint32, byte: WeightByte) -> list[Float32]:
    """DeepSpeed's bytes have no NaN, so they are moved into the fields of a wider type, two at a time."""
    if byte == WeightByte.E4M3:
        return convert.widen([word], E4M3)
    spreads = (word << 8, word)  # with bytes 0 and 2, or 1 and 3, at the top of their halves
    if byte == WeightByte.SUBNORMALS:
        pairs = [((spread >> 1) & 0x3F803F80) | (spread & Uint32(_SIGNS)) for spread in spreads]
        values = [convert.multiply(value, Float32(_FLOAT16_GAIN)) for value in convert.widen(pairs, F16)]
    else:
        magnitudes = [((spread >> 4) & 0x07F007F0) + _EXPONENT_GAP * 0x00010001 for spread in spreads]
        values = convert.widen(
            [each | (spread & Uint32(_SIGNS)) for each, spread in zip(magnitudes, spreads, strict=True)], BF16
        )
    first, third, second, fourth = values
    return [first, second, third, fourth]
