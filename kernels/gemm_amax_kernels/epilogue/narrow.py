"""Add up the splits of K, and write C and amax.

Every consumer group leaves its sums in shared memory, a line for each token. The warps of the cluster then
share the tokens out, and each reads its token's line from all CTAs in the order of their ranks. So the result
does not depend on timing, and needs no memory that must be cleared.
"""

import operator
from typing import Protocol, cast

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, convert, memory, ptx, wgmma
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes
from gemm_amax_kernels.config.formats import F32, OUTPUTS, Number
from gemm_amax_kernels.config.narrow import LANE_COLUMNS, SUMS_PITCH, NarrowConfig
from gemm_amax_kernels.config.schedulers import SplitKWork
from gemm_amax_kernels.epilogue import affine, amax
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_CONSUMER_BARRIER = 1
_LOADS_IN_FLIGHT = 8
Lines = list[list[Float32]]  # the lane's columns of each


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


def lines_at_once(config: Sums) -> int:
    """Their loads are in flight together. On an H100 a line by itself takes about 0.35 µs."""
    return 1 if config.tile_tokens < 32 else 2 if config.tile_tokens < 64 else 4


def lines_of_warp(
    config: Sums, sizes: Sizes, work: SplitKWork, tile: WorkTile, warp: Int32
) -> tuple[Int32, Int32]:
    """The warp's first line of sums, and the end of those that belong to a token."""
    first = (warp * work.splits + cute.arch.block_idx_in_cluster()) * lines_at_once(config)
    return first, cutlass.min(config.tile_tokens, sizes.m - tile.m)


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
    column, largest, target = first_column(tile), Float32(0), finish.target
    first, end = lines_of_warp(config, sizes, work, tile, warp)
    for line in cutlass.range(
        first, end, config.consumer_warps * work.splits * lines_at_once(config), unroll=1
    ):
        token = tile.m + line
        scales = affine.fetch_row_scale(
            finish.terms.a_rows, token + (cute.arch.lane_idx() & 3), sizes.m, tile.batch
        )
        lines = add_splits(config, line, work.splits)
        if finish.terms.a_rows != 0:
            lines = _scaled(lines, scales)
        lines = _with_terms(lines, column_terms, sizes.n - column)
        if target.amax != 0:
            largest = _largest(largest, lines, end - line)
        row = memory.line_address(target.c, target.strides, token, tile.batch)
        for index in cutlass.range_constexpr(len(OUTPUTS)):
            if target.output == index:
                for later in cutlass.range_constexpr(len(lines)):
                    is_inside = (column < sizes.n) & (line + later < end)
                    store(OUTPUTS[index], row + later * target.strides.line, column, lines[later], is_inside)
    return largest


def _scaled(lines: Lines, scales: Float32) -> Lines:
    """Lane i has line i's."""
    own = (cute.arch.shuffle_sync(scales, later) for later in range(len(lines)))
    return [[total * scale for total in sums] for sums, scale in zip(lines, own, strict=True)]


def _with_terms(lines: Lines, terms: list[affine.ColumnTerms], columns_left: Int32) -> Lines:
    return [with_terms(sums, terms, columns_left) for sums in lines]


def _largest(so_far: Float32, lines: Lines, lines_left: Int32) -> Float32:
    tops = [ptx.select(later < lines_left, amax.of(values), so_far) for later, values in enumerate(lines)]
    return amax.of([so_far, *tops])


@cute.jit
def add_splits(config: Constexpr[Sums], line: Int32, splits: Int32) -> Lines:
    lines = _add_rank(config, None, line, Int32(0))
    at_once = cutlass.const_expr(min(_LOADS_IN_FLIGHT // lines_at_once(config), 4))
    for first in cutlass.range(1, splits, at_once, unroll=1):
        for later in cutlass.range_constexpr(at_once):
            lines = _add_rank(
                config, lines, line, cutlass.min(first + later, splits - 1), first + later < splits
            )
    return lines


def _add_rank(
    config: Sums, lines: Lines | None, line: Int32, rank: Int32, when: Boolean | None = None
) -> Lines:
    own = memory.shared_base() + line * SUMS_PITCH + 4 * LANE_COLUMNS * cute.arch.lane_idx()
    for consumer_group in range(config.consumer_groups):
        start = barriers.in_cta(own, rank) + consumer_group * config.tile_tokens * SUMS_PITCH
        loaded = [
            convert.widen(
                memory.load("shared::cluster", start + later * SUMS_PITCH, 4 * LANE_COLUMNS, when), F32
            )
            for later in range(lines_at_once(config))
        ]
        lines = (
            [list(map(operator.add, *both)) for both in zip(lines, loaded, strict=True)] if lines else loaded
        )
    return cast(Lines, lines)


def with_terms(sums: list[Float32], terms: list[affine.ColumnTerms], columns_left: Int32) -> list[Float32]:
    """Columns past N become zero. If they are stored, it is into the padding of C's row."""
    values = map(affine.apply, sums, terms)
    return [ptx.select(index < columns_left, value, Float32(0)) for index, value in enumerate(values)]


def store(
    output: Number, row: Int64, column: Int32, values: list[Float32], when: Boolean | None = None
) -> None:
    size = LANE_COLUMNS * output.bits // 8
    memory.store("global", row + Int64((column >> 2) * size), convert.narrow(values, output), size, when)
