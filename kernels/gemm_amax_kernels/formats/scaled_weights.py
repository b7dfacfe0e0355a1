"""Block-scaled weights, from their stored form to wgmma's register operand.

Lane t takes the t-th 32 elements of each step, which is whole blocks and a single wide load, and pairs
them in the cheapest way. The tokens are in the matching `order`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, tma, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS, E2M1, MXFP4
from gemm_amax_kernels.config.narrow import STEP_K, TILE_WEIGHTS, NarrowConfig
from gemm_amax_kernels.formats import decoding
from gemm_amax_kernels.mainloop.narrow.layout import Stage
from gemm_amax_kernels.scheduler.work_tile import WorkTile

LANE_K = STEP_K // 4
_HALF_PAIRS = LANE_K // 4


def describe(config: NarrowConfig, b: Matrix, sizes: Sizes) -> tuple[TensorMap, TensorMap]:
    kind: Any = config.weights
    extents = (Int64(sizes.k) * kind.element.bits // 8, sizes.n, sizes.l)
    return (
        tma.describe(
            b.elements, extents, b.layout.strides, TILE_WEIGHTS, kind.line_bytes, config.is_streamed
        ),
        tma.describe_scales(b.scales, kind.blocking, sizes.n, sizes, kind.scale_bytes),
    )


def boxes(kind: Any, tile: WorkTile, step: Int32) -> list[tuple]:
    """Where a step's elements and scales are in those maps."""
    return [
        (step * kind.line_bytes, tile.n, tile.batch),
        (step * (kind.scale_bytes // tma.RUN_UNIT), tile.n // ATOM_ROWS, tile.batch),
    ]


def thread_rows(warp: Int32) -> tuple[Int32, Int32]:
    """The rows of the tile that serve as the thread's upper and lower row."""
    row = 16 * warp + wgmma.first_of_thread()[0]
    return row, row + 8


class Row(NamedTuple):
    """A lane's 32 elements as they are stored, and the bytes of their one or two scales."""

    words: list[Uint32]
    codes: Uint32


class Offsets(NamedTuple):
    """In a stage, the lane's first elements of its upper row, and their scales."""

    elements: Int32
    scales: Int32


def find_offsets(config: Any, warp: Int32) -> Offsets:
    """Through a shuffle, or where registers are short the compiler would work them out again in each step."""
    kind, lane, row = config.weights, cute.arch.lane_idx(), thread_rows(warp)[0]
    elements = memory.swizzled(row, (lane & 3) * (kind.line_bytes // 4), kind.line_bytes)
    scales = memory.scale_offset(row, (lane & 3) * (LANE_K // kind.blocking.size))
    return Offsets(*(cute.arch.shuffle_sync(offset, lane) for offset in (elements, scales)))


def read_elements(config: Any, stage: Stage, offset: Int32, lower: int) -> list[Uint32]:
    """The lower row is eight further on, where the swizzle repeats."""
    line_bytes, words = config.weights.line_bytes, []
    for byte in range(0, line_bytes // 4, CHUNK_BYTES):
        words += memory.load("shared", stage.weights + (offset ^ byte) + lower * line_bytes, CHUNK_BYTES)
    return words


def read(config: Any, stage: Stage, k_left: Int32, offsets: Offsets) -> list[Row]:
    # Past K the elements are zeros, but their scales are padding and may be NaN.
    is_inside, rows = (cute.arch.lane_idx() & 3) * LANE_K < k_left, []
    for lower in (0, 8):
        words = read_elements(config, stage, offsets.elements, lower)
        address = stage.scales + offsets.scales + memory.scale_offset(lower, 0)
        codes = memory.load("shared", address, LANE_K // config.weights.blocking.size, when=is_inside)
        rows.append(Row(words, *codes))
    return rows


def decode(config: Any, rows: list[Row]) -> Iterator[list[list[Uint32]]]:
    """The first and then the second 16 elements of both rows, as bfloat16 pairs.

    Scaling MXFP4 takes a branch. So where the registers allow, its halves are decoded together.
    """
    together = config.weights.blocking == MXFP4 and config.tile_tokens == 8
    for halves in [(0, 1)] if together else [(0,), (1,)]:
        decoded = _decode(config.weights, rows, halves)
        for first in range(0, len(decoded[0]), _HALF_PAIRS):
            yield [pairs[first : first + _HALF_PAIRS] for pairs in decoded]


def _decode(kind: Any, rows: list[Row], halves: tuple[int, ...]) -> list[list[Uint32]]:
    count, blocks = len(rows[0].words) // 2, LANE_K // kind.blocking.size
    words = [row.words[halves[0] * count : (halves[-1] + 1) * count] for row in rows]
    codes = [decoding.Code(row.codes, halves[0] % blocks, blocks) for row in rows]
    if kind.element != E2M1:
        return decoding.scale(kind, [convert.to_bf16x2(each, kind.element) for each in words], codes)
    tiny = [[pair for word in each for pair in decoding.tiny_pairs(word)] for each in words]
    return decoding.scale(kind, tiny, codes)
