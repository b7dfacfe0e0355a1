"""Block-scaled weights, from their stored form to wgmma's register operand.

wgmma gives the four lanes of a row interleaved pairs of k. But a sum does not care about its order. So
lane t simply takes the t-th 32 elements of each step, which is whole blocks and a single wide load, and
pairs them in the cheapest way. `tokens` puts the other operand in the matching order.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from gemm_amax_kernels.common import convert, memory, tma
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import ATOM_ROWS, E2M1, E4M3, E8M0
from gemm_amax_kernels.common.memory import CHUNK_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.streaming.config import STEP_K, TILE_WEIGHTS, Work
from gemm_amax_kernels.sm90.streaming.layout import Place, Stage

LANE_K = STEP_K // 4
_TINY_EXPONENT = 126
_SCALE_OF_TWO = 128
_BOTH_HALVES = 0x00010001
_ONE, _ONE_HALF = 0x3F80 * _BOTH_HALVES, 0x3F00 * _BOTH_HALVES


def describe(
    kind: Any, elements: Int64, scales: Int64, sizes: Sizes, work: Work
) -> tuple[TensorMap, TensorMap]:
    extents = (Int64(sizes.k) * kind.element.bits // 8, sizes.n, sizes.l)
    return (
        tma.describe(elements, extents, work.weight_strides, TILE_WEIGHTS, kind.line_bytes, streamed=True),
        tma.describe_scales(scales, kind.blocking, sizes.n, sizes, kind.scale_bytes),
    )


def boxes(kind: Any, place: Place, step: Int32) -> list[tuple]:
    """Where a step's elements and scales are in those maps."""
    return [
        (step * kind.line_bytes, place.weight_row, place.batch),
        (step * (kind.scale_bytes // tma.RUN_UNIT), place.weight_row // ATOM_ROWS, place.batch),
    ]


def thread_rows(warp: Int32) -> tuple[Int32, Int32]:
    """The rows of the tile that serve as the thread's upper and lower row."""
    row = 16 * warp + wgmma.first_of_thread()[0]
    return row, row + 8


class Row(NamedTuple):
    """A lane's 32 elements as they are stored, and the bytes of their one or two scales."""

    words: list[Uint32]
    codes: Uint32


def read(config: Any, stage: Stage, k_left: Int32, warp: Int32) -> list[Row]:
    kind, quarter = config.weights, cute.arch.lane_idx() & 3
    lane_bytes, blocks = kind.line_bytes // 4, LANE_K // kind.blocking.size
    rows = []
    for row in thread_rows(warp):
        words = []
        for byte in range(0, lane_bytes, CHUNK_BYTES):
            address = stage.weights + memory.swizzled(row, quarter * lane_bytes + byte, kind.line_bytes)
            words += memory.load("shared", address, CHUNK_BYTES)
        # Past K the elements are zeros, but their scales are padding and may be NaN.
        address = stage.scales + memory.scale_offset(row, quarter * blocks)
        rows.append(Row(words, *memory.load("shared", address, blocks, when=quarter * LANE_K < k_left)))
    return rows


def decode(config: Any, rows: list[Row], half: int) -> list[list[Uint32]]:
    """The first or the second 16 elements of both rows, as bfloat16 pairs."""
    kind = config.weights
    count = len(rows[0].words) // 2
    words = [row.words[half * count : (half + 1) * count] for row in rows]
    codes = [row.codes if kind.blocking.size == LANE_K else (row.codes >> 8 * half) & 0xFF for row in rows]
    if kind.element != E2M1:
        scales = [convert.scale_to_bf16x2(code, E8M0) for code in codes]
        return _times([convert.to_bf16x2(each, kind.element) for each in words], scales)
    tiny = [_tiny_pairs(each) for each in words]
    if kind.blocking.scale == E8M0:
        return _scale_tiny_pairs(tiny, codes)
    factor = (127 + _TINY_EXPONENT - kind.gain << 7) * _BOTH_HALVES
    return _times(
        tiny, [convert.multiply_bf16x2(convert.scale_to_bf16x2(code, E4M3), factor) for code in codes]
    )


def _times(rows: list[list[Uint32]], factors: list[Uint32]) -> list[list[Uint32]]:
    return [
        [convert.multiply_bf16x2(pair, factor) for pair in row]
        for row, factor in zip(rows, factors, strict=True)
    ]


def _tiny_pairs(words: list[Uint32]) -> list[Uint32]:
    """Elements i and i + 4 of each word, as bfloat16 that are 2^126 times too small.

    A multiplication copies a nibble to two places. The mask keeps the sign of one and the rest of the other.
    So 0xB, which is −1.5, times 0x1040 is 0xB2C0, and the mask leaves 0x80C0, which is −1.5 × 2^-126.
    """
    return [
        ((codes & (0x000F000F << shift)) * ((1 << 12 | 1 << 6) >> shift)) & Uint32(0x81C081C0)
        for word in words
        for codes in (word, word >> 8)
        for shift in (0, 4)
    ]


@cute.jit
def _scale_tiny_pairs(rows: list[list[Uint32]], codes: list[Uint32]) -> list[list[Uint32]]:
    """A scale up to 2 times 2^126 is still a bfloat16. Larger ones, rare in weights, take a second step."""
    capped = [cutlass.min(code, _SCALE_OF_TWO) for code in codes]
    rows = _times(rows, [((code + _TINY_EXPONENT) << 7) * _BOTH_HALVES for code in capped])
    if cute.arch.vote_any_sync(cutlass.max(*codes) > _SCALE_OF_TWO):
        rows = _times(rows, _excess(codes))
    return rows


def _excess(codes: list[Uint32]) -> list[Uint32]:
    halved = [convert.multiply_bf16x2(convert.scale_to_bf16x2(code, E8M0), _ONE_HALF) for code in codes]
    return [
        cutlass.select_(code > _SCALE_OF_TWO, half, Uint32(_ONE))
        for code, half in zip(codes, halved, strict=True)
    ]
