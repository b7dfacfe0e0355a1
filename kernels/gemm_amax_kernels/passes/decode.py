"""Multiply the elements of B, and of A, by their scales, into K-major 16-bit matrices.

A thread takes a square of 8 rows × 8 values of K, which its format decodes. No thread waits for another.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Layout, Sizes, Strides
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.passes import DecodeConfig
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.formats.squares import SQUARE, DecodeArguments, Square
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.passes.launching import Amax
from gemm_amax_kernels.scheduler import static as scheduler

TILE_ROWS, TILE_K = 64, 256
THREADS = TILE_ROWS * TILE_K // SQUARE**2


def count_tiles(rows: Int32, sizes: Sizes) -> Int32:
    return ceil_div(rows, TILE_ROWS) * ceil_div(sizes.k, TILE_K) * sizes.l


@cute.jit
def launch(
    config: Constexpr[DecodeConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    a_decoded: cute.Pointer,
    b_decoded: cute.Pointer,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    sizes: Sizes,
    a_layout: Layout,
    b_layout: Layout,
    a_decoded_strides: Strides,
    b_decoded_strides: Strides,
    group: Int32,
    stream: CUstream,
) -> None:
    """With an M of 0, only B is decoded. The decoded rows have room for a multiple of 8 values."""
    format = format_of(config.weights)
    a_scales, b_scales = format.scales_at(sfa.toint(), group), format.scales_at(sfb.toint(), group)
    of_a = DecodeArguments(a.toint(), a_scales, a_decoded.toint(), sizes.m, a_layout, a_decoded_strides)
    of_b = DecodeArguments(b.toint(), b_scales, b_decoded.toint(), sizes.n, b_layout, b_decoded_strides)
    kernel(config, of_a, of_b, Amax(amax_word.toint(), fresh_amax), sizes).launch(
        grid=(count_tiles(sizes.m, sizes) + count_tiles(sizes.n, sizes), 1, 1),
        block=(THREADS, 1, 1),
        min_blocks_per_mp=format.decoding_ctas_per_sm,
        preferred_smem_carveout=0,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[DecodeConfig], a: DecodeArguments, b: DecodeArguments, prepared: Amax, sizes: Sizes
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    amax.prepare(*prepared)
    tile, b_tiles = cute.arch.block_idx()[0], count_tiles(sizes.n, sizes)
    if cutlass.const_expr(not config.has_a) or tile < b_tiles:
        decode_tile(config, b, sizes.k, tile)
    else:
        decode_tile(config, a, sizes.k, tile - b_tiles)


@cute.jit
def decode_tile(config: Constexpr[DecodeConfig], matrix: DecodeArguments, k: Int32, tile: Int32) -> None:
    square = find_square(config, matrix, k, tile)
    if (square.row < matrix.rows) & (square.k < k):
        format_of(config.weights).decode_square(matrix, k, square, config.output)


def find_square(config: DecodeConfig, matrix: DecodeArguments, k: Int32, tile: Int32) -> Square:
    """Neighbouring threads take squares that are neighbours in the operand's memory."""
    thread = cute.arch.thread_idx()[0]
    if format_of(config.weights).is_one_n_major_matrix:
        batch, (tile_k, tile_row) = Int32(0), scheduler.divide(tile, ceil_div(matrix.rows, TILE_ROWS))
        across, down = scheduler.divide(thread, TILE_ROWS // SQUARE)
    else:
        rest, tile_k = scheduler.divide(tile, ceil_div(k, TILE_K))
        batch, tile_row = scheduler.divide(rest, ceil_div(matrix.rows, TILE_ROWS))
        along_k, along_rows = (scheduler.divide(thread, size // SQUARE) for size in (TILE_K, TILE_ROWS))
        down = ptx.select(matrix.layout.k_major != 0, along_k[0], along_rows[1])
        across = ptx.select(matrix.layout.k_major != 0, along_k[1], along_rows[0])
    return Square(tile_row * TILE_ROWS + down * SQUARE, tile_k * TILE_K + across * SQUARE, batch)
