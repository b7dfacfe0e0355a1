"""Block-scaled weights, from their stored form to wgmma's register operand.

wgmma gives the four lanes of a row interleaved pairs of k. But a sum does not care about its order. So
lane t simply takes the t-th 32 elements of each step, which is whole blocks and a single wide load, and
pairs them in the cheapest way. `tokens` puts the other operand in the matching order.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32

from gemm_amax_kernels.common import convert, memory, tma
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, E2M1
from gemm_amax_kernels.common.memory import CHUNK_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.streaming.config import STEP_K, TILE_WEIGHTS, Work
from gemm_amax_kernels.sm90.streaming.layout import Place, Stage

LANE_K = STEP_K // 4
_TWO_TO_126 = 0x7E807E80  # in both halves


def describe(
    kind: Any, elements: Int64, scales: Int64, sizes: Sizes, work: Work
) -> tuple[TensorMap, TensorMap]:
    extents = (sizes.k * kind.element.bits // 8, sizes.n, sizes.l)
    return (
        tma.describe(elements, extents, work.weight_strides, TILE_WEIGHTS, kind.line_bytes),
        tma.describe_scales(scales, kind.blocking, sizes.n, sizes, kind.scale_bytes),
    )


def load(
    kind: Any, maps: tuple[TensorMap, TensorMap], place: Place, step: Int32, stage: Stage, full: Int32
) -> None:
    tma.load(maps[0], (step * kind.line_bytes, place.weight_row, place.batch), stage.weights, full)
    at = (step * (kind.scale_bytes // tma.RUN_UNIT), place.weight_row // ATOM_ROWS, place.batch)
    tma.load(maps[1], at, stage.scales, full)


def thread_rows(warp: Int32) -> tuple[Int32, Int32]:
    """The rows of the tile that serve as the thread's upper and lower row."""
    row = 16 * warp + wgmma.first_of_thread()[0]
    return row, row + 8


def fetch_ahead(
    scales: Int64, sizes: Sizes, work: Work, place: Place, step: Int32, warp: Int32
) -> list[Uint32]:
    """These scales come with the stage."""
    return []


def decode(
    config: Any, stage: Stage, fetched: list[Uint32], k_left: Int32, warp: Int32
) -> list[list[Uint32]]:
    """Both rows of one step, as bfloat16 pairs."""
    return [_decode_row(config.weights, stage, row, k_left) for row in thread_rows(warp)]


def _decode_row(kind: Any, stage: Stage, row: Int32, k_left: Int32) -> list[Uint32]:
    quarter, lane_bytes = wgmma.first_of_thread()[1] >> 1, kind.line_bytes // 4
    words = []
    for byte in range(0, lane_bytes, CHUNK_BYTES):
        address = stage.weights + memory.swizzled(row, quarter * lane_bytes + byte, kind.line_bytes)
        words += memory.load("shared", address, CHUNK_BYTES)
    pairs = _fp4_pairs(words) if kind.element == E2M1 else convert.to_bf16x2(words, kind.element)

    blocks = LANE_K // kind.blocking.size
    first = quarter * blocks
    address = (
        stage.scales + (first >> 2) * ATOM_BYTES + (row & 31) * 16 + (row >> 5) * ATOM_BLOCKS + (first & 3)
    )
    # Past K the elements are zeros, but their scales are padding and may be NaN.
    codes = cutlass.select_(quarter * LANE_K < k_left, memory.load("shared", address, blocks)[0], Uint32(0))
    scales = convert.scales_to_bf16x2(codes, kind.blocking.scale, blocks)
    return [
        convert.multiply_bf16x2(pair, scales[index * blocks // len(pairs)])
        for index, pair in enumerate(pairs)
    ]


def _fp4_pairs(words: list[Uint32]) -> list[Uint32]:
    """Elements i and i + 4 of each word.

    A multiplication copies a nibble to two places. From one the mask keeps the sign, and from the other the
    three bits that then read as a bfloat16, 2^126 times too small.
    """
    pairs = []
    for word in words:
        for codes in (word, word >> 8):
            for shift in (0, 4):
                copies = (codes & (0x000F000F << shift)) * ((1 << 12 | 1 << 6) >> shift)
                pairs.append(convert.multiply_bf16x2(copies & Uint32(0x81C081C0), _TWO_TO_126))
    return pairs
