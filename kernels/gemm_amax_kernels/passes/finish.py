"""From sums to C and amax. A thread has four columns, whose terms it fetches once for several rows."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.config.arguments import Affine, Sizes, Strides
from gemm_amax_kernels.config.finish import FinishConfig, Window
from gemm_amax_kernels.config.formats import OUTPUTS, ceil_div
from gemm_amax_kernels.config.narrow import LANE_COLUMNS
from gemm_amax_kernels.epilogue import affine, amax
from gemm_amax_kernels.epilogue.narrow import store, with_terms
from gemm_amax_kernels.scheduler import static as scheduler

THREADS, TILE_ROWS = 128, 16
TILE_COLUMNS = THREADS * LANE_COLUMNS


def count_tiles(window: Window) -> tuple[Int32, Int32]:
    return ceil_div(window.rows.size, TILE_ROWS), ceil_div(window.columns.size, TILE_COLUMNS)


@cute.jit
def launch(
    config: Constexpr[FinishConfig],
    sums: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    sizes: Sizes,
    c_strides: Strides,
    output: Int32,
    window: Window,
    stream: CUstream,
) -> None:
    """`output` is an index into `formats.OUTPUTS`."""
    down, across = count_tiles(window)
    kernel(sums.toint(), c.toint(), amax_word.toint(), terms, sizes, c_strides, output, window).launch(
        grid=(window.batches.size * down * across, 1, 1), block=(THREADS, 1, 1), stream=stream
    )


@cute.kernel
def kernel(
    sums: Int64,
    c: Int64,
    amax_word: Int64,
    terms: Affine,
    sizes: Sizes,
    c_strides: Strides,
    output: Int32,
    window: Window,
) -> None:
    down, across = count_tiles(window)
    rest, tile_column = scheduler.divide(cute.arch.block_idx()[0], across)
    matrix, tile_row = scheduler.divide(rest, down)
    offset = tile_column * TILE_COLUMNS + cute.arch.thread_idx()[0] * LANE_COLUMNS
    batch, column, left = (
        window.batches.first + matrix,
        window.columns.first + offset,
        window.columns.size - offset,
    )
    largest = Float32(0)
    if left > 0:
        own = [affine.fetch_terms(terms, column + index, sizes.n, batch) for index in range(LANE_COLUMNS)]
        end = cutlass.min((tile_row + 1) * TILE_ROWS, window.rows.size)
        for line in cutlass.range(tile_row * TILE_ROWS, end, unroll=1):
            row, first = (
                window.rows.first + line,
                (matrix * window.rows.size + line) * window.columns.size + offset,
            )
            row_scale = affine.fetch_row_scale(terms.a_rows, row, sizes.m, batch)
            values = with_terms(read(sums + Int64(first) * 4, left, row_scale), own, left)
            largest = amax.of([largest, *values])
            for index in cutlass.range_constexpr(len(OUTPUTS)):
                if output == index:
                    store(OUTPUTS[index], memory.line_address(c, c_strides, row, batch), column, values)
    cute.arch.sync_warp()
    amax.publish(largest, amax_word)


def read(address: Int64, left: Int32, row_scale: Float32) -> list[Float32]:
    """One at a time, since a row of sums may start at any word."""
    words = [
        memory.load("global", address + 4 * index, 4, when=index < left)[0] for index in range(LANE_COLUMNS)
    ]
    return [word.bitcast(Float32) * row_scale for word in words]
