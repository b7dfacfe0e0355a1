"""Plain values to elements and blocked scales, in one pass.

A CTA takes 128 rows × 128 values of K, which is whole atoms of scales, so it writes their padding too. A
thread takes 4 rows × 16 values, and the 8 threads along K are neighbouring lanes. That shape reads and
writes whole sectors whichever way the source is contiguous, so a transposed one needs no shared memory.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, convert, memory, scheduler
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, ATOM_ROWS, E8M0, K_GRANULE, ceil_div
from gemm_amax_kernels.quantize import scales
from gemm_amax_kernels.quantize.config import QuantizeConfig, Source

TILE_K = 128
LANES_ALONG_K = TILE_K // QuantizeConfig.thread_k
THREADS = LANES_ALONG_K * ATOM_ROWS // QuantizeConfig.thread_rows


class Target(NamedTuple):
    """Rows of elements are contiguous, and padded with zeros to a multiple of `K_GRANULE`."""

    elements: Int64
    scales: Int64
    global_scale: Int64


@cute.jit
def launch(
    config: Constexpr[QuantizeConfig],
    values: cute.Pointer,
    amax_word: cute.Pointer,
    elements: cute.Pointer,
    block_scales: cute.Pointer,
    global_scale: cute.Pointer,
    source: Source,
    rounding: Int32,
    stream: CUstream,
) -> None:
    """`amax_word` and `global_scale` are NVFP4's, and `rounding` the other formats'."""
    target = Target(elements.toint(), block_scales.toint(), global_scale.toint())
    tiles = ceil_div(source.rows, ATOM_ROWS) * ceil_div(source.k, TILE_K)
    kernel(config, values.toint(), amax_word.toint(), target, source, rounding).launch(
        grid=(tiles, 1, 1),
        block=(THREADS, 1, 1),
        min_blocks_per_mp=64 // config.source.bits,
        preferred_smem_carveout=0,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[QuantizeConfig],
    values: Int64,
    amax_word: Int64,
    target: Target,
    source: Source,
    rounding: Int32,
) -> None:
    tile_row, tile_k = scheduler.divide(cute.arch.block_idx()[0], ceil_div(source.k, TILE_K))
    down, across = scheduler.divide(cute.arch.thread_idx()[0], LANES_ALONG_K)
    row = tile_row * ATOM_ROWS + down * config.thread_rows
    k = tile_k * TILE_K + across * config.thread_k
    rows = (load_transposed if config.transposed else load_rows)(config, values, source, row, k)
    whole = Float32(1)
    if cutlass.const_expr(config.format.blocking.scale != E8M0):
        whole = scales.global_scale(memory.load("global.nc", amax_word, 4)[0].bitcast(Float32))
        memory.store("global", target.global_scale, [whole.bitcast(Uint32)], 4, when=(row == 0) & (k == 0))
    for index in cutlass.range_constexpr(config.thread_rows):
        byte, words = quantize_values(config, rows[index], whole, rounding)
        store_row(config, target, source, row + index, k, byte, words)


def load_rows(
    config: QuantizeConfig, values: Int64, source: Source, row: Int32, k: Int32
) -> list[list[Float32]]:
    """What lies outside the source reads as zero."""
    per_load = memory.CHUNK_BYTES * 8 // config.source.bits
    start = values + Int64(row) * source.strides.line + Int64(k) * (config.source.bits // 8)
    rows = []
    for index in range(config.thread_rows):
        words = []
        for part in range(config.thread_k // per_load):
            inside = (row + index < source.rows) & (k + part * per_load < source.k)
            address = start + index * source.strides.line + part * memory.CHUNK_BYTES
            words += memory.load("global.nc", address, memory.CHUNK_BYTES, when=inside)
        rows.append(words)
    return [convert.widen(words, config.source) for words in rows]


def load_transposed(
    config: QuantizeConfig, values: Int64, source: Source, row: Int32, k: Int32
) -> list[list[Float32]]:
    """A thread's rows are all inside one matrix, or all outside the source."""
    width = config.source.bits // 8
    batch, row_in_batch = scheduler.divide(row, source.rows_per_batch)
    start = memory.line_address(values, source.strides, k, batch) + Int64(row_in_batch) * width
    lines_left = cutlass.select_(row < source.rows, source.k - k, Int32(0))
    lines = [
        memory.load(
            "global.nc",
            start + index * source.strides.line,
            config.thread_rows * width,
            when=index < lines_left,
        )
        for index in range(config.thread_k)
    ]
    return [
        list(column) for column in zip(*(convert.widen(words, config.source) for words in lines), strict=True)
    ]


def quantize_values(
    config: QuantizeConfig, values: list[Float32], whole: Float32, rounding: Int32
) -> tuple[Uint32, list[Uint32]]:
    """The scale byte and the packed elements."""
    blocking, element = config.format.blocking, config.format.element
    largest = amax.of(values)
    if blocking.size > config.thread_k:  # the neighbouring lane has the other half of the block
        largest = amax.of([largest, cute.arch.shuffle_sync_bfly(largest, 1)])
    if blocking.scale == E8M0:
        byte, factor = scales.power_of_two(largest, element, rounding)
    else:
        byte, factor = scales.two_level(largest, whole)
    scaled = [convert.multiply(value, factor) for value in values]
    return byte, convert.narrow(scaled, element, config.native_fp4)


def store_row(
    config: QuantizeConfig,
    target: Target,
    source: Source,
    row: Int32,
    k: Int32,
    byte: Uint32,
    words: list[Uint32],
) -> None:
    blocking = config.format.blocking
    inside = (row < source.rows) & (k < source.k)
    stored_k = ceil_div(source.k, K_GRANULE) * K_GRANULE
    address = target.elements + ((Int64(row) * Int64(stored_k) + Int64(k)) >> (8 // blocking.bits - 1))
    words = [cutlass.select_(inside, word, Uint32(0)) for word in words]
    memory.store("global", address, words, 4 * len(words), when=(row < source.rows) & (k < stored_k))

    blocks, (block, offset) = ceil_div(source.k, blocking.size), scheduler.divide(k, blocking.size)
    address = memory.scale_address(target.scales, source.rows, blocks, row, block, Int32(0))
    in_an_atom = block < ceil_div(blocks, ATOM_BLOCKS) * ATOM_BLOCKS
    memory.store(
        "global", address, [cutlass.select_(inside, byte, Uint32(0))], 1, when=in_an_atom & (offset == 0)
    )
