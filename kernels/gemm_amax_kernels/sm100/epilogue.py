"""The epilogue: four warps that take a finished accumulator to C and amax, while the next is being filled.

A thread owns one row of the tile, and reads it 32 columns at a time.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.common import affine, amax, barriers, convert, memory, scheduler, staging
from gemm_amax_kernels.common.arguments import Affine, Schedule, Sizes
from gemm_amax_kernels.common.memory import CHUNK_BYTES
from gemm_amax_kernels.common.scheduler import Tile
from gemm_amax_kernels.common.staging import Boxes
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm100 import shared, tcgen05
from gemm_amax_kernels.sm100.config import CHUNK_COLUMNS, CTA_ROWS, EPILOGUE_WARPS, WARP_ROWS, GemmConfig


def boxes(config: GemmConfig) -> Boxes:
    return Boxes(config.output, WARP_ROWS, config.tile_n, config.box_line_bytes)


@cute.jit
def store_tiles(
    config: Constexpr[GemmConfig],
    tmem: Int32,
    c_map: TensorMap,
    amax_word: Int64,
    terms: Affine,
    sizes: Sizes,
    schedule: Schedule,
    warp: Int32,
) -> None:
    seat = scheduler.find_seat(schedule)
    largest = Float32(0)
    tile_turn = Int32(0)
    for patch in range(scheduler.first_patch(), schedule.patches, schedule.clusters):
        tile = scheduler.find_tile(schedule, seat, patch, CTA_ROWS, config.tile_n)
        part = Tile(tile.row + warp * WARP_ROWS, tile.column, tile.batch)
        if terms.active:
            share_terms(config, terms, tile, sizes.n)
        row_scale = affine.fetch_row_scale(terms.a_rows, part.row + cute.arch.lane_idx(), sizes.m, tile.batch)
        shared.accumulator_ring(config).wait_full(tile_turn)
        tcgen05.fence_after_sync()
        with_row = store_tile(config, tmem, c_map, terms, row_scale, sizes, part, warp, tile_turn, largest)
        # Rows and columns outside C hold products of padding, which may be NaN.
        largest = cutlass.select_(part.row + cute.arch.lane_idx() < sizes.m, with_row, largest)
        tile_turn += 1
    amax.publish(largest, amax_word)
    staging.drain()


def share_terms(config: GemmConfig, terms: Affine, tile: Tile, n: Int32) -> None:
    thread = cute.arch.thread_idx()[0]
    columns = [tile.column + thread + start for start in range(0, config.tile_n, CTA_ROWS)]
    table = memory.shared_base() + config.terms_offset
    fetched = [affine.fetch_terms(terms, column, n, tile.batch) for column in columns]
    affine.share(table, CTA_ROWS, fetched, config.tile_n)


def store_tile(
    config: GemmConfig,
    tmem: Int32,
    c_map: TensorMap,
    terms: Affine,
    row_scale: Float32,
    sizes: Sizes,
    part: Tile,
    warp: Int32,
    tile_turn: Int32,
    largest: Float32,
) -> Float32:
    plan, cut = config.tensor_memory, boxes(config)
    acc = tmem + warp * WARP_ROWS * tcgen05.LANE + (tile_turn & 1) * plan.second_accumulator
    buffers = memory.shared_base() + config.staging_offset + warp * (config.staging_bytes // EPILOGUE_WARPS)
    # The shared columns go first, so the first accumulator is read backwards.
    reverse = (~tile_turn & 1) * (config.tile_n - CHUNK_COLUMNS) if plan.overlap else Int32(0)
    chunks_per_box = cut.columns // CHUNK_COLUMNS
    for chunk in range(config.tile_n // CHUNK_COLUMNS):
        column = (chunk * CHUNK_COLUMNS) ^ reverse
        values = tcgen05.load_chunk(acc + column)
        if chunk + 1 == plan.chunks_before_release:
            release_accumulator(config, tile_turn)
        values = finish_chunk(config, values, terms.active, row_scale, column)
        largest = include_chunk(largest, values, sizes.n - part.column - column)
        box, place = divmod(chunk, chunks_per_box)
        if place == 0:
            buffer = cut.claim(buffers, box)
        in_box = column & (cut.columns - 1)
        write_chunk(cut, buffer, in_box, values)
        if place + 1 == chunks_per_box:
            cut.send(buffer, c_map, part.row, part.column + column - in_box, part.batch)
    return largest


def release_accumulator(config: GemmConfig, tile_turn: Int32) -> None:
    """Each warp tells the issuer, which in a pair may be in the other CTA."""
    tcgen05.fence_before_sync()
    cute.arch.sync_warp()
    leader = cute.arch.block_idx_in_cluster() & -config.ctas_per_mma
    empty = shared.accumulator_ring(config).empty(tile_turn)
    barriers.arrive_in_cta(empty, leader, when=cute.arch.lane_idx() == 0)


@cute.jit
def finish_chunk(
    config: Constexpr[GemmConfig], values: list[Float32], active: Int32, row_scale: Float32, column: Int32
) -> list[Float32]:
    if active:
        values = apply_terms(memory.shared_base() + config.terms_offset, values, row_scale, column)
    return values


def apply_terms(table: Int32, values: list[Float32], row_scale: Float32, column: Int32) -> list[Float32]:
    terms = [each for index in range(0, len(values), 2) for each in affine.read_pair(table, column + index)]
    return list(map(affine.apply, (value * row_scale for value in values), terms))


@cute.jit
def include_chunk(largest: Float32, values: list[Float32], columns_left: Int32) -> Float32:
    if columns_left >= CHUNK_COLUMNS:
        largest = amax.of([largest, *values])
    else:
        largest = amax.of([largest, *clear_from(values, columns_left)])
    return largest


def clear_from(values: list[Float32], first: Int32) -> list[Float32]:
    return [cutlass.select_(index < first, value, Float32(0)) for index, value in enumerate(values)]


def write_chunk(cut: Boxes, buffer: Int32, column: Int32, values: list[Float32]) -> None:
    words = convert.narrow(values, cut.output, native_fp4=True)
    start = (column >> 1) * (cut.output.bits // 4)
    for index in range(0, len(words), 4):
        cut.write(buffer, cute.arch.lane_idx(), start + 4 * index, words[index : index + 4], CHUNK_BYTES)
