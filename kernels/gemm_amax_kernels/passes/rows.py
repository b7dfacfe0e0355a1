"""Rewrite an operand's rows for a GEMM, reading them once.

A CTA takes whole rows, because folding and NVFP4's scale for a token both need the row's largest value. A
vector of 16 values goes from its stored or plain form to elements and a scale byte, exactly as `quantize`
would leave them, and from there to bfloat16 or to folded e4m3.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.formats import E4M3, F32, FP4_HEADROOM, Rounding, ceil_div
from gemm_amax_kernels.config.passes import TileList
from gemm_amax_kernels.config.rows import (
    MAX_THREADS,
    NATURAL_ORDER,
    VECTOR,
    RowsArguments,
    RowsConfig,
    Spread,
)
from gemm_amax_kernels.config.weights import TILE_K
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.formats import folding, order, scales
from gemm_amax_kernels.passes import launching
from gemm_amax_kernels.passes.launching import Amax
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table

_VECTORS_PER_K_TILE = TILE_K // VECTOR


class Row(NamedTuple):
    """Where the thread's row is, and where it goes."""

    values: Int64
    block_scales: Int64
    tokens: Int64
    k: Int32
    vectors: Int32
    is_e5m2: Int32
    order: Int32


class Vector(NamedTuple):
    """`size` is a stored vector's scale byte, or the bits of a plain one's largest magnitude."""

    words: list[Uint32]
    size: Uint32


@cute.jit
def launch(
    config: Constexpr[RowsConfig],
    rows: RowsArguments,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    spread: Spread,
    tiles: TileList,
    stream: CUstream,
) -> None:
    ctas = (rows.sizes.l * rows.sizes.m - 1) // spread.cta_rows + 1
    if cutlass.const_expr(config.lists_tiles):
        call = kernel(config, rows, None, spread, ctas, tiles)
    else:
        call = kernel(config, rows, Amax(amax_word.toint(), fresh_amax), spread, None, None)
    options = launching.early(ctas + int(config.lists_tiles), spread.row_threads, spread.cta_rows)
    if cutlass.const_expr(config.lists_tiles and config.rounded_to is not None):  # or ptxas spills
        options["min_blocks_per_mp"] = 1
    call.launch(**options, max_number_threads=(MAX_THREADS, 1, 1), smem=spread.shared_bytes, stream=stream)


@cute.kernel
def kernel(
    config: Constexpr[RowsConfig],
    rows: RowsArguments,
    prepared: Amax | None,
    spread: Spread,
    ctas: Int32 | None,
    tiles: TileList | None,
) -> None:
    """If the first CTA lists the tiles, the others start at the last row.

    What the kernel before wrote last is still in L2, and so will be what the GEMM reads first.
    """
    cute.arch.griddepcontrol_launch_dependents()
    cta, (thread, row_in_cta, _) = cute.arch.block_idx()[0], cute.arch.thread_idx()
    if cutlass.const_expr(not config.lists_tiles):
        rewrite(config, rows, cta, spread, prepared)
    elif cta > 0:
        rewrite(config, rows, ctas - cta, spread)
    elif (thread < 32) & (row_in_cta == 0):
        assert tiles is not None
        table.warm(tiles.ends, tiles.groups)
        cute.arch.griddepcontrol_wait()
        table.fill(*tiles)


@cute.jit
def rewrite(
    config: Constexpr[RowsConfig],
    rows: RowsArguments,
    cta: Int32,
    spread: Spread,
    prepared: Amax | None = None,
) -> None:
    """It waits for the kernel before, and prepares any amax."""
    (thread, row_in_cta, _), threads = cute.arch.thread_idx(), spread.row_threads
    index = Uint32(cta * spread.cta_rows) + Uint32(row_in_cta)
    exists = index < Uint32(rows.sizes.l * rows.sizes.m)
    row = find_row(config, rows, Int32(index), exists)
    cute.arch.griddepcontrol_wait()
    if cutlass.const_expr(prepared is not None):
        assert prepared is not None
        amax.prepare(ptx.select(row_in_cta == 0, prepared.word, Int64(0)), prepared.is_fresh)
    held = [load_vector(config, row, thread + each * threads) for each in range(config.held_vectors)]
    top = Uint32(0)
    if cutlass.const_expr(config.makes_scales):
        top = cutlass.max(*[vector.size for vector in held])
        for start in cutlass.range(config.held_vectors * threads, row.vectors, threads, unroll=1):
            top = cutlass.max(top, load_vector(config, row, start + thread).size)
        top = largest_in_row(top, threads)
        given = memory.load_factor(ptx.select(exists, Int64(rows.row_scales), Int64(0)), index)
        scale = [(row_scale(config, top) * given).bitcast(Uint32)]
        memory.store("global", rows.output.scales + 4 * Int64(index), scale, 4, when=exists & (thread == 0))
    for each in cutlass.range_constexpr(config.held_vectors):
        write_vector(config, row, thread + each * threads, held[each], top)
    for start in cutlass.range(config.held_vectors * threads, row.vectors, threads, unroll=1):
        write_vector(config, row, start + thread, load_vector(config, row, start + thread), top)


def find_row(config: RowsConfig, rows: RowsArguments, index: Int32, exists: Boolean) -> Row:
    """One that does not exist is empty."""
    sizes, vectors = rows.sizes, ceil_div(rows.sizes.k, TILE_K) * _VECTORS_PER_K_TILE
    (batch, row), blocks = scheduler.divide(index, sizes.m), ceil_div(sizes.k, config.blocking.size)
    return Row(
        memory.line_address(rows.values, rows.layout.strides, row, batch),
        memory.scale_address(rows.block_scales, sizes.m, blocks, row, Int32(0), batch),
        rows.output.tokens + Int64(index) * Int64(vectors) * (VECTOR * config.operand.bits // 8),
        ptx.select(exists, Int32(sizes.k), Int32(0)),
        ptx.select(exists, Int32(vectors), Int32(0)),
        rows.layout.is_e5m2,
        rows.output.order,
    )


def load_vector(config: RowsConfig, row: Row, vector: Int32) -> Vector:
    """Past K it is zeros."""
    source, inside = config.source, vector * VECTOR < row.k
    size, words = VECTOR * source.bits // 8, []
    for byte in range(0, size, CHUNK_BYTES):
        words += memory.load(
            "global", row.values + Int64(vector) * size + byte, min(size, CHUNK_BYTES), inside
        )
    if config.rounded_to is None:
        offset = memory.scale_offset(Int32(0), vector // (config.blocking.size // VECTOR))
        return Vector(words, *memory.load("global", row.block_scales + Int64(Uint32(offset)), 1, inside))
    largest = amax.of(convert.widen(words, F32) if source == F32 else amax.of_halves(words, config.plain))
    return Vector(words, largest.bitcast(Uint32))


def largest_in_row(size: Uint32, threads: Int32) -> Uint32:
    """Both kinds of size order as integers, with NaN on top."""
    lane, text = cute.arch.lane_idx(), "redux.sync.max.u32 $0, $1, 0xffffffff;"
    of_warp = ptx.fetch([Uint32], text, size)
    thread, row_in_cta, _ = cute.arch.thread_idx()
    words = memory.shared_base() + 4 * row_in_cta * (threads >> 5)
    memory.store("shared", words + 4 * (thread >> 5), of_warp, 4, when=lane == 0)
    cute.arch.sync_threads()
    of_warps = memory.load("shared", words + 4 * lane, 4, when=32 * lane < threads)
    return ptx.fetch([Uint32], text, *of_warps)[0]


def choose_scale(config: RowsConfig, size: Uint32, top: Uint32) -> tuple[Uint32, Float32]:
    """A block's scale byte, and the factor that its plain values are multiplied by."""
    format, largest = config.rounded_to, size.bitcast(Float32)
    if format is None:
        return size, Float32(1)
    if format.has_global_scale:
        return scales.two_level(largest, row_scale(config, top))
    return scales.power_of_two(largest, ScaleRule.of(Rounding.UP, format.element))


def row_scale(config: RowsConfig, top: Uint32) -> Float32:
    if config.operand != E4M3:
        return scales.global_scale(top.bitcast(Float32))
    headroom = FP4_HEADROOM if config.blocking.bits == 4 else 0
    return folding.scale(choose_scale(config, top, top)[0]) * 2.0**-headroom


def as_stored(config: RowsConfig, vector: Vector, top: Uint32) -> Vector:
    if config.rounded_to is None:
        return vector
    size = vector.size
    if config.blocking.size > VECTOR:  # the neighbouring lane has the other half of the block
        size = cutlass.max(size, cute.arch.shuffle_sync_bfly(size, 1))
    code, factor = choose_scale(config, size, top)
    values = [convert.multiply(value, factor) for value in convert.widen(vector.words, config.plain)]
    return Vector(convert.narrow(values, config.rounded_to.element), code)


def write_vector(config: RowsConfig, row: Row, index: Int32, vector: Vector, top: Uint32) -> None:
    words, code = as_stored(config, vector, top)
    if config.operand == E4M3:
        shift = Int32(choose_scale(config, top, top)[0] - code)
        store_vector(row, index, [folding.shift_down(config.blocking.bits, words, shift)])
        return
    if config.rounded_to:
        pairs = convert.to_bf16x2(words, config.rounded_to.element)
    else:
        pairs = convert.stored_to_bf16x2(words, config.blocking.bits, row.is_e5m2)
    pairs = scales.apply(pairs, code, config.blocking.scale)
    store_vector(row, index, [pairs[:4], pairs[4:]])


@cute.jit
def store_vector(row: Row, index: Int32, chunks: list[list[Uint32]]) -> None:
    """One chunk of e4m3, or two of bfloat16."""
    if row.order == NATURAL_ORDER:
        for later in cutlass.range_constexpr(len(chunks)):
            address = row.tokens + Int64(len(chunks) * index + later) * CHUNK_BYTES
            memory.store("global", address, chunks[later], CHUNK_BYTES, when=index < row.vectors)
    elif cutlass.const_expr(len(chunks) == 1):
        store_in_order(row, index, chunks)
    elif row.order == 4:
        store_in_order(row, index, [order.four_apart(chunk) for chunk in chunks])
    else:
        store_in_order(row, index, chunks)


def store_in_order(row: Row, index: Int32, chunks: list[list[Uint32]]) -> None:
    """Vectors 2t and 2t + 1 of a k-tile meet decoding lane t: see `order`."""
    lane, first = (index >> 1) & 3, index & -_VECTORS_PER_K_TILE
    for later, chunk in enumerate(chunks):
        position = first * len(chunks) + 4 * ((index & 1) * len(chunks) + later) + lane
        words = order.transpose_lanes(chunk, apart=2)
        memory.store(
            "global", row.tokens + Int64(position) * CHUNK_BYTES, words, CHUNK_BYTES, when=index < row.vectors
        )
