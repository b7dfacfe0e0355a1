"""From a warp's 16 rows of accumulators, wgmma's or `mma.sync`'s, to C and amax."""

import dataclasses

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import convert, memory, ptx, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Bytes, Finish, Sizes, Strides, Target
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import BF16, E4M3, OUTPUTS, ceil_div
from gemm_amax_kernels.config.sm120 import Sm120Config
from gemm_amax_kernels.epilogue import affine, amax, output
from gemm_amax_kernels.epilogue.staging import Boxes
from gemm_amax_kernels.scheduler.grouped.static import GroupedScheduler, Scheduler
from gemm_amax_kernels.scheduler.stream_k import SharingScheduler
from gemm_amax_kernels.scheduler.work_tile import WorkTile


def boxes(config: DenseConfig) -> Boxes:
    """Of the fused epilogues, only the grouped one has boxes, for a bfloat16 C."""
    return Boxes(
        config.output or BF16, config.warp_rows, config.tile_n, config.box_line_bytes, config.box_buffers
    )


def describe(config: DenseConfig, target: Target, sizes: Sizes) -> TensorMap | None:
    """A fused epilogue's threads store C themselves, also in groups if its lines are not whole chunks."""
    if config.is_grouped:
        line = Bytes(ceil_div(target.strides.line, memory.CHUNK_BYTES) * memory.CHUNK_BYTES)
        return boxes(config).describe(target.c, sizes._replace(l=1), Strides(line, line))
    if config.is_fused:
        return None
    if config.output:
        return boxes(config).describe(target.c, sizes, target.strides)
    # A map counts bytes. So one serves every type, if each fills the lines of a box.
    bits = sum(Int64(target.output == index) * each.bits for index, each in enumerate(OUTPUTS))
    in_bytes = sizes._replace(n=Int64(sizes.n) * bits // 8)
    return boxes(config)._replace(output=E4M3).describe(target.c, in_bytes, target.strides)


def terms_of(scheduler: Scheduler | SharingScheduler, terms: Affine, tile: WorkTile) -> Affine:
    if isinstance(scheduler, GroupedScheduler):
        return output.of_expert(terms, tile.group, scheduler.sizes.l, scheduler.work.pitches)
    return terms


def fetch_factors(
    config: DenseConfig, terms: Affine, b_row_scales: Int64 | None, sizes: Sizes, tile: WorkTile, warp: Int32
) -> list[Float32]:
    """One column's scale and bias, then the scales of the thread's two rows. The MMAs hide these loads.

    Only a folded B has scales for its rows.
    """
    column = tile.column + cute.arch.thread_idx()[0]
    column = cutlass.max(column, 0) if config.is_grouped else column
    scale, bias = affine.fetch_terms(terms, column, sizes.n, tile.batch)
    row = tile.m + warp * config.warp_rows + wgmma.first_of_thread()[0]
    if b_row_scales is not None:
        scale *= affine.fetch_row_scale(b_row_scales, column, sizes.n, tile.batch)
    rows = [affine.fetch_row_scale(terms.a_rows, each, sizes.m, tile.batch) for each in (row, row + 8)]
    return [scale, bias, *rows]


def apply_factors(config: DenseConfig, acc: cute.Tensor, fetched: list[Float32]) -> None:
    scale, bias, *row_scales = fetched
    table = memory.shared_base() + config.terms_offset
    affine.share(table, 32 * config.consumer_warps, [(scale, bias)], config.tile_n)
    for start in range(0, cute.size(acc), 4):
        columns = affine.read_pair(table, wgmma.first_of_thread()[1] + wgmma.offset(start)[1])
        for index in range(start, start + 4):
            acc[index] = affine.apply(acc[index] * row_scales[index // 2 % 2], columns[index % 2])


@cute.jit
def store_tile(
    config: Constexpr[DenseConfig],
    acc: cute.Tensor,
    c_map: TensorMap,
    sizes: Sizes,
    tile: WorkTile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    """Store this warp's rows, and return `largest` with them included."""
    part = tile._replace(m=tile.m + warp * config.warp_rows, n=tile.column)
    rows_left, columns_left = part.m_end - part.m, sizes.n - part.n
    if (rows_left < config.warp_rows) | (columns_left < config.tile_n):
        _clear_outside(acc, rows_left, columns_left)
    buffers = memory.shared_base() + config.staging_offset + warp * config.staging_bytes_per_warp
    for box in cutlass.range_constexpr(boxes(config).per_tile):
        largest = _store_box(boxes(config), box, acc, buffers, c_map, part, largest)
    return largest


@cute.jit
def store_any_type(
    config: Constexpr[Sm120Config],
    acc: cute.Tensor,
    finish: Finish,
    c_map: TensorMap,
    sizes: Sizes,
    tile: WorkTile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    """`store_tile`, for a kernel that learns C's type at run time."""
    for index in cutlass.range_constexpr(len(config.outputs)):
        if finish.target.output == OUTPUTS.index(config.outputs[index]):
            typed = cutlass.const_expr(dataclasses.replace(config, output=config.outputs[index]))
            largest = store_tile(typed, acc, c_map, sizes, tile, warp, largest)
    return largest


def _clear_outside(acc: cute.Tensor, rows_left: Int32, columns_left: Int32) -> None:
    """TMA pads with zeros, but zero times an infinite element is a NaN that amax must not see."""
    first_row, first_column = wgmma.first_of_thread()
    for index in range(cute.size(acc)):
        row, column = wgmma.offset(index)
        inside = (row < rows_left - first_row) & (column < columns_left - first_column)
        acc[index] = ptx.select(inside, acc[index], Float32(0))


def _store_box(
    cut: Boxes, box: int, acc: cute.Tensor, buffers: Int32, c_map: TensorMap, part: WorkTile, largest: Float32
) -> Float32:
    count = cut.columns // 2
    values = [acc[box * count + index] for index in range(count)]
    first_row, first_column = wgmma.first_of_thread()
    pair_bytes = cut.output.bits // 4
    buffer = cut.claim(buffers, box)
    for index in range(0, count, 2):
        row, column = wgmma.offset(index)
        byte = ((first_column >> 1) + column // 2) * pair_bytes
        cut.write(
            buffer, first_row + row, byte, convert.narrow(values[index : index + 2], cut.output), pair_bytes
        )
    cut.send(buffer, c_map, part.m, part.n + box * cut.columns, part.batch)
    return amax.of([largest, *values])
