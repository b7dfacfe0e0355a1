"""Rewrite A as the 16-bit token matrix, in the `order` that the narrow main loop decodes B in, or in its own.

Rows are padded with zeros to whole k-tiles. A block-scaled A becomes bfloat16. But float32 scales are left to
the main loop, and the elements then become float16, to which the weights decode in fewer instructions.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import Layout, Sizes
from gemm_amax_kernels.config.formats import E4M3, FP8_BLOCK, Blocking, Number, ceil_div
from gemm_amax_kernels.config.passes import TileList, TokensConfig
from gemm_amax_kernels.config.rows import NATURAL_ORDER
from gemm_amax_kernels.config.weights import TILE_K
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.formats import order
from gemm_amax_kernels.passes import launching
from gemm_amax_kernels.passes.launching import Amax
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table

THREADS = 256
VECTOR = 8  # values to a thread
VECTORS_PER_K_TILE = TILE_K // VECTOR


class Buffers(NamedTuple):
    a: Int64
    sfa: Int64
    tokens: Int64


@cute.jit
def launch(
    config: Constexpr[TokensConfig],
    a: cute.Pointer,
    sfa: cute.Pointer,
    tokens: cute.Pointer,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    sizes: Sizes,
    layout: Layout,
    tiles: TileList,
    stream: CUstream,
) -> None:
    """A is K-major, and K a multiple of 8."""
    buffers = Buffers(a.toint(), sfa.toint(), tokens.toint())
    if cutlass.const_expr(config.lists_tiles):
        call = kernel(config, buffers, None, sizes, layout, tiles)
    else:
        call = kernel(config, buffers, Amax(amax_word.toint(), fresh_amax), sizes, layout, None)
    threads = Int64(sizes.l * sizes.m) * Int64(ceil_div(sizes.k, TILE_K) * VECTORS_PER_K_TILE)
    ctas = Int32(ceil_div(threads, THREADS)) + int(config.lists_tiles)
    call.launch(**launching.early(ctas, THREADS), stream=stream)


@cute.kernel
def kernel(
    config: Constexpr[TokensConfig],
    buffers: Buffers,
    prepared: Amax | None,
    sizes: Sizes,
    layout: Layout,
    tiles: TileList | None,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    cta = cute.arch.block_idx()[0]
    if cutlass.const_expr(not config.lists_tiles):
        assert prepared is not None
        amax.prepare(*prepared)
        rewrite(config, buffers, sizes, layout, cta)
    elif cta > 0:
        rewrite(config, buffers, sizes, layout, cta - 1)
    elif cute.arch.thread_idx()[0] < 32:
        assert tiles is not None
        table.fill(*tiles)


def rewrite(config: TokensConfig, buffers: Buffers, sizes: Sizes, layout: Layout, cta: Int32) -> None:
    vectors = ceil_div(sizes.k, TILE_K) * VECTORS_PER_K_TILE
    flat_row, vector = scheduler.divide(cta * THREADS + cute.arch.thread_idx()[0], vectors)
    batch, row = scheduler.divide(flat_row, sizes.m)
    exists = batch < sizes.l
    is_inside = exists & (vector * VECTOR < sizes.k)
    pairs = load_vector(config.source, buffers, sizes, layout, (row, vector * VECTOR, batch), is_inside)
    # Vector 4t + w of a k-tile is pairs 4w to 4w + 3 of decoding lane t. After the transpose, its thread has
    # pair 4w + t of all four lanes, which is chunk 4w + t. So the base-4 digits swap: 6 writes chunk 9.
    chunk, words = vector, pairs
    if config.weight_bits != NATURAL_ORDER:
        chunk = (vector & -VECTORS_PER_K_TILE) + 4 * (vector & 3) + (vector >> 2 & 3)
        words = order.transpose_lanes(order.four_apart(pairs) if config.weight_bits == 4 else pairs, apart=4)
    index = Int64(flat_row) * Int64(vectors) + Int64(chunk)
    memory.store("global", buffers.tokens + index * CHUNK_BYTES, words, CHUNK_BYTES, when=exists)


def load_vector(
    source: Blocking | Number, buffers: Buffers, sizes: Sizes, layout: Layout, at: tuple, when: Boolean
) -> list[Uint32]:
    """Four pairs of neighbouring values."""
    row, k, batch = at
    address = memory.line_address(buffers.a, layout.strides, row, batch) + Int64((k >> 3) * source.bits)
    words = memory.load("global", address, source.bits, when)
    if not isinstance(source, Blocking):
        return words
    if source == FP8_BLOCK:
        return [pair for word in words for pair in convert.fp8_to_f16x2(word, E4M3)]
    blocks = ceil_div(sizes.k, source.size)
    address = memory.scale_address(buffers.sfa, sizes.m, blocks, row, k // source.size, batch)
    scale = convert.scale_to_bf16x2(memory.load("global", address, 1, when)[0], source.scale)
    pairs = convert.stored_to_bf16x2(words, source.bits, layout.is_e5m2)
    return [convert.multiply_bf16x2(pair, scale) for pair in pairs]
