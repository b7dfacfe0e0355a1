"""Add up the splits of K, and write C and amax.

Every consumer group leaves its sums in shared memory, a line for each token. The warps of the cluster then
share the tokens out, and each reads its token's line from all CTAs in the order of their ranks. So the result
does not depend on timing, and needs no memory that must be cleared.
"""

import itertools
import math
from typing import Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, convert, memory, ptx, wgmma
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes
from gemm_amax_kernels.config.formats import F32, OUTPUTS, Number
from gemm_amax_kernels.config.narrow import LANE_COLUMNS, SUMS_PITCH, NarrowConfig
from gemm_amax_kernels.config.schedulers import SplitKWork
from gemm_amax_kernels.epilogue import affine, amax
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_CONSUMER_BARRIER = 1
_RANKS_IN_FLIGHT = 4


class Sums(Protocol):
    """What the rest of the epilogue needs of a kernel's config."""

    @property
    def tile_tokens(self) -> int: ...
    @property
    def consumer_groups(self) -> int: ...
    @property
    def consumer_warps(self) -> int: ...


def leave_sums(
    config: NarrowConfig, acc: cute.Tensor, consumer_group: Int32, rows: tuple[Int32, Int32]
) -> None:
    """This overwrites the stages, so every consumer warp must be done with them."""
    cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=32 * config.consumer_warps)
    first = (
        memory.shared_base() + (consumer_group * config.tile_tokens + wgmma.first_of_thread()[1]) * SUMS_PITCH
    )
    for index in range(cute.size(acc)):
        lower, token = wgmma.offset(index)
        memory.store(
            "shared",
            first + 4 * rows[lower // 8] + token * SUMS_PITCH,
            [(acc[index] * 2.0**config.gain).bitcast(Uint32)],
            4,
        )


def first_column(tile: WorkTile) -> Int32:
    return tile.n + LANE_COLUMNS * cute.arch.lane_idx()


def fetch_terms(terms: Affine, sizes: Sizes, tile: WorkTile) -> list[affine.ColumnTerms]:
    return [
        affine.fetch_terms(terms, first_column(tile) + index, sizes.n, tile.batch)
        for index in range(LANE_COLUMNS)
    ]


def lines_of_warp(
    config: Sums, sizes: Sizes, work: SplitKWork, tile: WorkTile, warp: Int32
) -> tuple[Int32, Int32]:
    """The warp's first line of sums, and the end of those that belong to a token."""
    first = (warp * work.splits + cute.arch.block_idx_in_cluster()) * work.parts
    return first, cutlass.min(config.tile_tokens, sizes.m * work.parts - tile.m)


@cute.jit
def store_tokens(
    config: Constexpr[Sums],
    finish: Finish,
    column_terms: list[affine.ColumnTerms],
    sizes: Sizes,
    work: SplitKWork,
    tile: WorkTile,
    warp: Int32,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    column, largest = first_column(tile), Float32(0)
    first, end = lines_of_warp(config, sizes, work, tile, warp)
    for line in cutlass.range(first, end, config.consumer_warps * work.splits * work.parts, unroll=1):
        token = (tile.m + line) >> (work.parts - 1)
        row_scale = affine.fetch_row_scale(finish.terms.a_rows, token, sizes.m, tile.batch)
        sums = add_splits(config, line, work.splits)
        if work.parts == 2:
            sums = add_parts(sums, add_splits(config, line + 1, work.splits))
        values = with_terms([total * row_scale for total in sums], column_terms, sizes.n - column)
        largest = amax.of([largest, *values])
        row = memory.line_address(finish.target.c, finish.target.strides, token, tile.batch)
        if column < sizes.n:
            for index in cutlass.range_constexpr(len(OUTPUTS)):
                if finish.target.output == index:
                    store(OUTPUTS[index], row, column, values)
    return largest


def add_parts(highs: list[Float32], lows: list[Float32]) -> list[Float32]:
    """Beside an infinite high part, the low part may be a NaN from one of its zeros."""
    return [
        ptx.select(amax.of([high]) == math.inf, high, high + low)
        for high, low in zip(highs, lows, strict=True)
    ]


def join_parts(acc: cute.Tensor) -> None:
    """A thread has both lines of a float16 token. Their sum takes the place of the first."""
    for index in range(0, cute.size(acc), 2):
        (acc[index],) = add_parts([acc[index]], [acc[index + 1]])


@cute.jit
def add_splits(config: Constexpr[Sums], line: Int32, splits: Int32) -> list[Float32]:
    sums = [Float32(0)] * LANE_COLUMNS
    for first in cutlass.range(0, splits, _RANKS_IN_FLIGHT, unroll=1):
        sums = add_ranks(config, sums, line, first, splits)
    return sums


def add_ranks(config: Sums, sums: list[Float32], line: Int32, first: Int32, splits: Int32) -> list[Float32]:
    address = memory.shared_base() + line * SUMS_PITCH + 4 * LANE_COLUMNS * cute.arch.lane_idx()
    for later, consumer_group in itertools.product(range(_RANKS_IN_FLIGHT), range(config.consumer_groups)):
        source = (
            barriers.in_cta(address, cutlass.min(first + later, splits - 1))
            + consumer_group * config.tile_tokens * SUMS_PITCH
        )
        words = memory.load("shared::cluster", source, 4 * LANE_COLUMNS, when=first + later < splits)
        sums = [total + value for total, value in zip(sums, convert.widen(words, F32), strict=True)]
    return sums


def with_terms(sums: list[Float32], terms: list[affine.ColumnTerms], columns_left: Int32) -> list[Float32]:
    """Columns past N become zero. If they are stored, it is into the padding of C's row."""
    values = map(affine.apply, sums, terms)
    return [ptx.select(index < columns_left, value, Float32(0)) for index, value in enumerate(values)]


def store(output: Number, row: Int64, column: Int32, values: list[Float32]) -> None:
    size = LANE_COLUMNS * output.bits // 8
    memory.store("global", row + Int64((column >> 2) * size), convert.narrow(values, output), size)
