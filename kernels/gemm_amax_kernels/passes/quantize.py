"""Plain values to elements and blocked scales, in one pass.

A CTA takes 128 rows × 128 values of K, which is whole atoms of scales, so it writes their padding too. A
thread takes 4 rows × 16 values, and the 8 threads along K are neighbouring lanes. That shape reads and
writes whole sectors whichever way the source is contiguous, so elements never pass through shared memory.
The scales do, because storing them byte by byte would cost as much as a tenth of the whole.
"""

import operator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.formats import ATOM_BYTES, ATOM_ROWS, E8M0, F32, K_GRANULE, ceil_div
from gemm_amax_kernels.config.quantize import QuantizeConfig, QuantizeInput
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.formats import scales
from gemm_amax_kernels.scheduler import static as scheduler

TILE_K = 128
LANES_ALONG_K = TILE_K // QuantizeConfig.thread_k
THREADS = LANES_ALONG_K * ATOM_ROWS // QuantizeConfig.thread_rows
WARPS = THREADS // 32

Lines = list[list[Uint32]]  # a thread's words, as they lie in the source


class QuantizeOutput(NamedTuple):
    """Rows of elements are contiguous, and padded with zeros to a multiple of `K_GRANULE`."""

    elements: Int64
    scales: Int64
    global_scale: Int64


def atoms_per_tile(config: QuantizeConfig) -> int:
    return TILE_K // config.format.blocking.atom_k


def shared_atoms(config: QuantizeConfig, turn: int) -> Int32:
    """After those of the last turn comes a word for each warp."""
    return memory.shared_base() + turn * ATOM_BYTES * atoms_per_tile(config)


@cute.jit
def launch(
    config: Constexpr[QuantizeConfig],
    values: cute.Pointer,
    amax_word: cute.Pointer,
    elements: cute.Pointer,
    block_scales: cute.Pointer,
    global_scale: cute.Pointer,
    source: QuantizeInput,
    rule: ScaleRule,
    stream: CUstream,
) -> None:
    """`amax_word` and `global_scale` are NVFP4's, and `rule` the other formats'."""
    output = QuantizeOutput(elements.toint(), block_scales.toint(), global_scale.toint())
    kernel(config, values.toint(), amax_word.toint(), output, source, rule).launch(
        **launch_shape(config, source), stream=stream
    )


def launch_shape(config: QuantizeConfig, source: QuantizeInput) -> dict[str, object]:
    return {
        "grid": (ceil_div(source.rows, ATOM_ROWS) * ceil_div(source.k, TILE_K), 1, 1),
        "block": (THREADS, 1, 1),
        "min_blocks_per_mp": config.ctas_per_sm,
        "preferred_smem_carveout": 10,
        "smem": config.turns * ATOM_BYTES * atoms_per_tile(config) + 4 * WARPS,
    }


@cute.kernel
def kernel(
    config: Constexpr[QuantizeConfig],
    values: Int64,
    amax_word: Int64,
    output: QuantizeOutput,
    source: QuantizeInput,
    rule: ScaleRule,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()  # A pass over the result may come next.
    quantize_tile(config, values, amax_word, output, source, rule, *own_tile(source))


def own_tile(source: QuantizeInput) -> tuple[Int32, Int32]:
    return scheduler.divide(cute.arch.block_idx()[0], ceil_div(source.k, TILE_K))


def quantize_tile(
    config: QuantizeConfig,
    values: Int64,
    amax_word: Int64,
    output: QuantizeOutput,
    source: QuantizeInput,
    rule: ScaleRule,
    tile_row: Int32,
    tile_k: Int32,
) -> None:
    down, across = scheduler.divide(cute.arch.thread_idx()[0], LANES_ALONG_K)
    row = tile_row * ATOM_ROWS + down * config.thread_rows
    k = tile_k * TILE_K + across * config.thread_k
    lines = (load_transposed if config.transposed else load_rows)(config, values, source, row, k)
    wholes = global_scales(config, amax_word, output, source, row, k)
    if config.format.blocking.scale == F32:
        factors = choose_float32_scales(config, lines, source, row)
    else:
        factors = choose_scales(config, lines, wholes, rule, source, row, k)
    store_scales(config, output, source, tile_row, tile_k)
    store_elements(config, lines, factors, output, source, row, k)


def load_rows(config: QuantizeConfig, values: Int64, source: QuantizeInput, row: Int32, k: Int32) -> Lines:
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
    return rows


def load_transposed(
    config: QuantizeConfig, values: Int64, source: QuantizeInput, row: Int32, k: Int32
) -> Lines:
    """A thread's rows are all inside one matrix, or all outside the source."""
    width = config.source.bits // 8
    batch, row_in_batch = scheduler.divide(row, source.rows_per_batch)
    start = memory.line_address(values, source.strides, k, batch) + Int64(row_in_batch) * width
    lines_left = ptx.select(row < source.rows, source.k - k, Int32(0))
    return [
        memory.load(
            "global.nc.L2::256B",
            start + index * source.strides.line,
            config.thread_rows * width,
            when=index < lines_left,
        )
        for index in range(config.thread_k)
    ]


def global_scales(
    config: QuantizeConfig,
    amax_word: Int64,
    output: QuantizeOutput,
    source: QuantizeInput,
    row: Int32,
    k: Int32,
) -> list[Float32]:
    """Those of a thread's rows. Each is stored by the thread that has the first value under it."""
    if not config.format.has_global_scale:
        return [Float32(1)] * config.thread_rows
    if not config.per_row:
        whole = scales.global_scale(memory.load("global.nc", amax_word, 4)[0].bitcast(Float32))
        memory.store("global", output.global_scale, [whole.bitcast(Uint32)], 4, when=(row == 0) & (k == 0))
        return [whole] * config.thread_rows
    places = [((Int64(row) + index) * 4, row + index < source.rows) for index in range(config.thread_rows)]
    words = [memory.load("global.nc", amax_word + offset, 4, when=inside)[0] for offset, inside in places]
    wholes = [scales.global_scale(word.bitcast(Float32)) for word in words]
    for whole, (offset, inside) in zip(wholes, places, strict=True):
        memory.store(
            "global", output.global_scale + offset, [whole.bitcast(Uint32)], 4, when=inside & (k == 0)
        )
    return wholes


def row_values(config: QuantizeConfig, lines: Lines, row: int) -> list[Float32]:
    if not config.transposed:
        return convert.widen(lines[row], config.source)
    word, place = divmod(row, 32 // config.source.bits)
    return [convert.widen([line[word]], config.source)[place] for line in lines]


def row_maxima(config: QuantizeConfig, lines: Lines) -> list[Float32]:
    """16-bit values are compared as they are packed, two to an instruction."""
    if config.source.bits == 32:
        return [amax.of(row_values(config, lines, row)) for row in range(config.thread_rows)]
    if config.transposed:
        return [half for words in zip(*lines, strict=True) for half in amax.of_halves(words, config.source)]
    return [amax.of(amax.of_halves(words, config.source)) for words in lines]


def choose_scales(
    config: QuantizeConfig,
    lines: Lines,
    wholes: list[Float32],
    rule: ScaleRule,
    source: QuantizeInput,
    row: Int32,
    k: Int32,
) -> list[Float32]:
    """Leave each row's scale byte in shared memory, and return what its values are to be multiplied by."""
    blocking, factors = config.format.blocking, []
    block, offset = scheduler.divide(k & (TILE_K - 1), blocking.size)
    first = shared_atoms(config, config.turn) + memory.scale_offset(row, block)
    for index, (largest, whole) in enumerate(zip(row_maxima(config, lines), wholes, strict=True)):
        if blocking.size > config.thread_k:  # the neighbouring lane has the other half of the block
            largest = amax.of([largest, cute.arch.shuffle_sync_bfly(largest, 1)])
        is_mx = blocking.scale == E8M0
        byte, factor = scales.power_of_two(largest, rule) if is_mx else scales.two_level(largest, whole)
        byte = ptx.select((row + index < source.rows) & (k < source.k), byte, Uint32(0))
        memory.store("shared", first + 16 * index, [byte], 1, when=offset == 0)
        factors.append(factor)
    return factors


def choose_float32_scales(
    config: QuantizeConfig, lines: Lines, source: QuantizeInput, row: Int32
) -> list[Float32]:
    """The same for blocks of a whole tile's K. Lane i of a row's eight works out the scale of row i % 4."""
    lane, maxima = cute.arch.lane_idx(), row_maxima(config, lines)
    for distance in (1, 2, 4):
        maxima = [amax.of([each, cute.arch.shuffle_sync_bfly(each, distance)]) for each in maxima]
    index, largest = lane & (config.thread_rows - 1), maxima[0]
    for later, other in enumerate(maxima[1:], 1):
        largest = ptx.select(index == later, other, largest)
    bits, factor = scales.float32(shared_by_rows(config, largest, source.rows_per_scale))
    place = shared_atoms(config, config.turn) + memory.scale_offset(row + index, Int32(0))
    bits = ptx.select(row + index < source.rows, bits, Uint32(0))
    memory.store("shared", place, [bits], 4, when=(lane & config.thread_rows) == 0)
    return [cute.arch.shuffle_sync(factor, lane - index + each) for each in range(config.thread_rows)]


@cute.jit
def shared_by_rows(config: Constexpr[QuantizeConfig], largest: Float32, rows_per_scale: Int32) -> Float32:
    """That of the whole CTA, if its rows share a scale."""
    if rows_per_scale > 1:
        words, lane = shared_atoms(config, config.turns), cute.arch.lane_idx()
        own = [Uint32(amax.of_warp(largest))]
        memory.store("shared", words + 4 * cute.arch.warp_idx(), own, 4, when=lane == 0)
        cute.arch.barrier(barrier_id=1, number_of_threads=THREADS)
        (word,) = memory.load("shared", words + 4 * (lane & (WARPS - 1)), 4)
        largest = amax.of_warp(word.bitcast(Float32)).bitcast(Float32)
    return largest


@cute.jit
def store_scales(
    config: Constexpr[QuantizeConfig],
    output: QuantizeOutput,
    source: QuantizeInput,
    tile_row: Int32,
    tile_k: Int32,
) -> None:
    """Only the first warp waits for the others."""
    atoms = ceil_div(source.k, config.format.blocking.atom_k)
    first = tile_k * atoms_per_tile(config)
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
        cute.arch.barrier(barrier_id=2 * config.turn, number_of_threads=THREADS)
        start = output.scales + (Int64(tile_row) * Int64(atoms) + Int64(first)) * ATOM_BYTES
        for atom in cutlass.range_constexpr(atoms_per_tile(config)):
            byte = atom * ATOM_BYTES + cute.arch.lane_idx() * memory.CHUNK_BYTES
            words = memory.load("shared", shared_atoms(config, config.turn) + byte, memory.CHUNK_BYTES)
            memory.store("global", start + Int64(byte), words, memory.CHUNK_BYTES, when=first + atom < atoms)
    else:
        cute.arch.barrier_arrive(barrier_id=2 * config.turn, number_of_threads=THREADS)


@cute.jit
def store_elements(
    config: Constexpr[QuantizeConfig],
    lines: Lines,
    factors: list[Float32],
    output: QuantizeOutput,
    source: QuantizeInput,
    row: Int32,
    k: Int32,
) -> None:
    element = config.format.element
    stored_k, to_bytes = ceil_div(source.k, K_GRANULE) * K_GRANULE, 8 // element.bits - 1
    line = Int64(stored_k >> to_bytes)
    first = output.elements + Int64(row) * line + Int64(k >> to_bytes)
    # A NaN factor would turn the zeros past K into NaN.
    kept = masks(
        cutlass.min(source.k - k, config.thread_k), element.bits, config.thread_k * element.bits // 32
    )
    for index in cutlass.range_constexpr(config.thread_rows):
        if (row + index < source.rows) & (k < stored_k):
            words = encode(config, row_values(config, lines, index), factors[index], kept)
            memory.store("global", first + index * line, words, 4 * len(words))


def encode(
    config: QuantizeConfig, values: list[Float32], factor: Float32, kept: list[Uint32]
) -> list[Uint32]:
    scaled = [convert.multiply(value, factor) for value in values]
    return list(map(operator.and_, convert.narrow(scaled, config.format.element, config.native_fp4), kept))


def masks(count: Int32, bits: int, words: int) -> list[Uint32]:
    """Ones over the first `count` packed values. PTX clamps a shift of 32 or more."""
    kept = [cutlass.max(count * bits - 32 * word, 0) for word in range(words)]
    return [~ptx.compute(Uint32, "shl.b32 $0, 0xffffffff, $1;", each) for each in kept]
