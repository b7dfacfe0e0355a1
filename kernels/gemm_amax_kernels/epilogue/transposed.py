"""From the sums of Cᵀ to `lines`. The terms are applied in registers, and shared memory then transposes."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import memory, wgmma
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import CONSUMER_GROUP_WARPS, SUMS_PITCH, NarrowConfig
from gemm_amax_kernels.config.schedulers import Pitches
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.epilogue import affine, amax, cases, lines, output
from gemm_amax_kernels.epilogue.affine import ColumnTerms
from gemm_amax_kernels.epilogue.lines import Lines
from gemm_amax_kernels.epilogue.wide import Fetched, apply_terms
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_CONSUMER_BARRIER = 1
Rows = tuple[Int32, Int32]  # of the tile: the thread's upper and lower one


def fetch(
    acc: cute.Tensor, terms: Affine, tile: WorkTile, rows: Rows, sizes: Sizes, pitches: Pitches
) -> Fetched:
    """Where there is no such expert, column or token, the terms are those of the nearest."""
    tokens = [tile.m + first + cute.arch.lane_idx() for first in range(0, 2 * cute.size(acc), 32)]
    scales = [affine.fetch_row_scale(terms.a_rows, token, sizes.m, Int32(0)) for token in tokens]
    return Fetched(_fetch_columns(terms, tile, rows, sizes, pitches), scales)


@cute.jit
def _fetch_columns(
    terms: Affine, tile: WorkTile, rows: Rows, sizes: Sizes, pitches: Pitches
) -> list[ColumnTerms]:
    upper, lower = (Float32(1), Float32(0)), (Float32(1), Float32(0))
    if terms.active:
        own = output.of_expert(terms, tile.group, sizes.l, pitches)
        upper = affine.fetch_terms(own, cutlass.max(tile.column + rows[0], 0), sizes.n, Int32(0))
        lower = affine.fetch_terms(own, cutlass.max(tile.column + rows[1], 0), sizes.n, Int32(0))
    return [upper, lower]


@cute.jit
def finish_tile(
    config: Constexpr[NarrowConfig | WideConfig],
    acc: cute.Tensor,
    rows: Rows,
    fetched: Fetched,
    finish: Finish,
    tile: WorkTile,
    sizes: Sizes,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    scale(config, acc, fetched, finish.terms, tile)
    case, count, largest = cases.find(finish), count_lines(acc, tile), Float32(0)
    for index in cutlass.range_constexpr(len(cases.OF_GROUPS) + 1):
        number = (*cases.OF_GROUPS, cases.ANY)[index]
        if case == number:
            largest = store_batches(config, number, acc, rows, cases.fix(finish, number), tile, count, sizes)
    return largest


@cute.jit
def scale(
    config: Constexpr[NarrowConfig | WideConfig],
    acc: cute.Tensor,
    fetched: Fetched,
    terms: Affine,
    tile: WorkTile,
) -> None:
    """A tile with no k-tiles keeps its zeros."""
    if tile.k_tiles > 0:
        apply_terms(config, acc, terms, fetched)


def count_lines(acc: cute.Tensor, tile: WorkTile) -> Int32:
    return cute.arch.make_warp_uniform(cutlass.min(2 * cute.size(acc), tile.m_end - tile.m))


@cute.jit
def store_batches(
    config: Constexpr[NarrowConfig | WideConfig],
    case: Constexpr[int],
    acc: cute.Tensor,
    rows: Rows,
    finish: Finish,
    tile: WorkTile,
    count: Int32,
    sizes: Sizes,
) -> Float32:
    whole, largest = output.global_scale(finish.target), Float32(0)
    batches, share = (
        ceil_div(2 * cute.size(acc), config.batch_lines),
        config.batch_lines // CONSUMER_GROUP_WARPS,
    )
    for index in cutlass.range(batches, unroll=1 if case == cases.ANY else batches):
        if index * config.batch_lines < count:
            _sync_consumer_warps()  # with the readers of the lines before
            for candidate in cutlass.range_constexpr(batches):
                if index == candidate:
                    _leave_lines(config, acc, rows, candidate)
            _sync_consumer_warps()
            # If a branch on the warp might diverge, ptxas keeps the next main loop out of uniform registers.
            own = cute.arch.make_warp_uniform(cute.arch.warp_idx()) * share
            batch = _batch(config, tile, index, count)
            largest = amax.of([largest, lines.store(share, batch, own, finish, whole, sizes)])
    return largest


def _sync_consumer_warps() -> None:
    cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=32 * CONSUMER_GROUP_WARPS)


def _leave_lines(config: NarrowConfig | WideConfig, acc: cute.Tensor, rows: Rows, batch: int) -> None:
    start = memory.shared_base() + config.sums_offset + wgmma.first_of_thread()[1] * SUMS_PITCH
    for index in range(cute.size(acc)):
        lower, line = wgmma.offset(index)
        if line // config.batch_lines == batch:
            address = start + 4 * rows[lower // 8] + line % config.batch_lines * SUMS_PITCH
            memory.store("shared", address, [acc[index].bitcast(Uint32)], 4)


def _batch(config: NarrowConfig | WideConfig, tile: WorkTile, index: Int32, count: Int32) -> Lines:
    first, end = tile.m + index * config.batch_lines, tile.m + count
    return Lines(memory.shared_base() + config.sums_offset, tile.column, first, end, Int32(2), Int32(1))
