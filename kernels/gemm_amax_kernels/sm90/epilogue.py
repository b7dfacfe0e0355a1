"""From wgmma's accumulators to C and amax.

A warp holds 16 rows of the tile. Of every 8 columns, lane i has columns 2·(i % 4) and the next, in rows
i // 4 and i // 4 + 8. They are four consecutive accumulators, the upper row's pair first.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from gemm_amax_kernels.common import amax, convert, memory
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.scheduler import Tile
from gemm_amax_kernels.common.staging import Boxes
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90.config import GemmConfig


def boxes(config: GemmConfig) -> Boxes:
    return Boxes(config.output, config.warp_rows, config.tile_n)


def _offset(index: int) -> tuple[int, int]:
    """The row and column of an accumulator, relative to the thread's first."""
    return 8 * (index // 2 % 2), 8 * (index // 4) + index % 2


def _first_of_thread() -> tuple[Int32, Int32]:
    lane = cute.arch.lane_idx()
    return lane >> 2, 2 * (lane & 3)


@cute.jit
def store_tile(
    config: Constexpr[GemmConfig],
    acc: cute.Tensor,
    c_map: TensorMap,
    sizes: Sizes,
    tile: Tile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    """Store this warp's rows, and return `largest` with them included."""
    part = Tile(tile.row + warp * config.warp_rows, tile.column, tile.batch)
    rows_left, columns_left = sizes.m - part.row, sizes.n - part.column
    if (rows_left < config.warp_rows) | (columns_left < config.tile_n):
        _clear_outside(acc, rows_left, columns_left)
    buffers = memory.shared_base() + config.staging_offset + warp * config.staging_bytes_per_warp
    for box in cutlass.range_constexpr(boxes(config).per_tile):
        largest = _store_box(boxes(config), box, acc, buffers, c_map, part, largest)
    return largest


def _clear_outside(acc: cute.Tensor, rows_left: Int32, columns_left: Int32) -> None:
    """TMA pads with zeros, but zero times an infinite element is a NaN that amax must not see."""
    first_row, first_column = _first_of_thread()
    for index in range(cute.size(acc)):
        row, column = _offset(index)
        inside = (row < rows_left - first_row) & (column < columns_left - first_column)
        acc[index] = cutlass.select_(inside, acc[index], Float32(0))


def _store_box(
    cut: Boxes, box: int, acc: cute.Tensor, buffers: Int32, c_map: TensorMap, part: Tile, largest: Float32
) -> Float32:
    count = cut.columns // 2
    values = [acc[box * count + index] for index in range(count)]
    first_row, first_column = _first_of_thread()
    pair_bytes = cut.output.bits // 4
    buffer = cut.claim(buffers, box)
    for index in range(0, count, 2):
        row, column = _offset(index)
        byte = ((first_column >> 1) + column // 2) * pair_bytes
        cut.write(
            buffer, first_row + row, byte, convert.narrow(values[index : index + 2], cut.output), pair_bytes
        )
    cut.send(buffer, c_map, part.row, part.column + box * cut.columns, part.batch)
    return amax.include(largest, values)
