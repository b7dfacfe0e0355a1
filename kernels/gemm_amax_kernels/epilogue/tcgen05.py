"""The epilogue: four warps that take a finished accumulator to C and amax, while the next is being filled.

A thread owns one row of the tile, and reads it 32 columns at a time.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, tcgen05, tma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes, Target
from gemm_amax_kernels.config.narrow import SUMS_PITCH
from gemm_amax_kernels.config.tcgen05 import CHUNK_COLUMNS, CTA_ROWS, EPILOGUE_WARPS, WARP_ROWS, Tcgen05Config
from gemm_amax_kernels.epilogue import affine, amax, staging
from gemm_amax_kernels.epilogue.staging import Boxes
from gemm_amax_kernels.mainloop.tcgen05 import cta
from gemm_amax_kernels.scheduler.static import StaticScheduler
from gemm_amax_kernels.scheduler.work_tile import WorkTile


def boxes(config: Tcgen05Config) -> Boxes:
    assert config.output
    return Boxes(config.output, WARP_ROWS, config.tile_n, config.box_line_bytes)


def describe(config: Tcgen05Config, target: Target, sizes: Sizes) -> TensorMap | None:
    """Where C's type is learnt at run time, the threads store it themselves."""
    return boxes(config).describe(target.c, sizes, target.strides) if config.output else None


@cute.jit
def store_tiles(
    config: Constexpr[Tcgen05Config],
    tmem: Int32,
    scheduler: StaticScheduler,
    c_map: TensorMap,
    finish: Finish,
    warp: Int32,
) -> None:
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(c_map)
    cluster_coord, sizes, terms = scheduler.cluster_coord(), scheduler.sizes, finish.terms
    largest, tile_state = Float32(0), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in range(first, end, stride):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        part = tile._replace(m=tile.m + warp * WARP_ROWS)
        if terms.active:
            share_terms(config, terms, tile.n, sizes.n, tile.batch)
        row_scale = affine.fetch_row_scale(terms.a_rows, part.m + cute.arch.lane_idx(), sizes.m, tile.batch)
        with_row = store_tile(config, tmem, c_map, terms, row_scale, sizes, part, warp, tile_state, largest)
        # Rows and columns outside C hold products of padding, which may be NaN.
        largest = ptx.select(part.m + cute.arch.lane_idx() < sizes.m, with_row, largest)
        tile_state += 1
    amax.publish(largest, finish.target.amax)
    staging.drain()


def share_terms(config: Tcgen05Config, terms: Affine, first: Int32, n: Int32, batch: Int32) -> None:
    """Columns outside C get the terms of the nearest."""
    thread = cute.arch.thread_idx()[0]
    columns = [cutlass.max(first + thread + start, 0) for start in range(0, config.tile_n, CTA_ROWS)]
    table = memory.shared_base() + config.terms_offset
    fetched = [affine.fetch_terms(terms, column, n, batch) for column in columns]
    affine.share(table, CTA_ROWS, fetched, config.tile_n)


def store_tile(
    config: Tcgen05Config,
    tmem: Int32,
    c_map: TensorMap,
    terms: Affine,
    row_scale: Float32,
    sizes: Sizes,
    part: WorkTile,
    warp: Int32,
    tile_state: Int32,
    largest: Float32,
) -> Float32:
    plan, cut = config.tensor_memory, boxes(config)
    acc = cta.await_accumulator(config, tmem, warp, tile_state)
    buffers = memory.shared_base() + config.staging_offset + warp * (config.staging_bytes // EPILOGUE_WARPS)
    reverse = cta.reading_order(config, tile_state, CHUNK_COLUMNS)
    chunks_per_box = cut.columns // CHUNK_COLUMNS
    for chunk in range(config.tile_n // CHUNK_COLUMNS):
        column = (chunk * CHUNK_COLUMNS) ^ reverse
        values = tcgen05.load_chunk(acc + column)
        if chunk + 1 == plan.chunks_before_release:
            cta.release_accumulator(config, tile_state)
        values = finish_chunk(config, values, terms.active, row_scale, column)
        largest = include_chunk(largest, values, sizes.n - part.n - column)
        box, place = divmod(chunk, chunks_per_box)
        if place == 0:
            buffer = cut.claim(buffers, box)
        in_box = column & (cut.columns - 1)
        write_chunk(cut, buffer, in_box, values)
        if place + 1 == chunks_per_box:
            cut.send(buffer, c_map, part.m, part.n + column - in_box, part.batch)
    return largest


@cute.jit
def finish_chunk(
    config: Constexpr[Tcgen05Config], values: list[Float32], active: Int32, row_scale: Float32, column: Int32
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
    return [ptx.select(index < first, value, Float32(0)) for index, value in enumerate(values)]


def write_chunk(cut: Boxes, buffer: Int32, column: Int32, values: list[Float32]) -> None:
    words = convert.narrow(values, cut.output, native_fp4=True)
    start = (column >> 1) * (cut.output.bits // 4)
    for index in range(0, len(words), 4):
        cut.write(buffer, cute.arch.lane_idx(), start + 4 * index, words[index : index + 4], CHUNK_BYTES)


def leave_sums(config: Tcgen05Config, acc: Int32) -> None:
    """Under split-K, where a thread has one weight's. The MMAs are done, so the stages are free."""
    column = memory.shared_base() + 4 * cute.arch.thread_idx()[0]
    for first in range(0, config.tile_n, CHUNK_COLUMNS):
        for token, value in enumerate(
            tcgen05.load_chunk(acc + first, min(config.tile_n, CHUNK_COLUMNS)), first
        ):
            memory.store("shared", column + token * SUMS_PITCH, [value.bitcast(Uint32)], 4)
