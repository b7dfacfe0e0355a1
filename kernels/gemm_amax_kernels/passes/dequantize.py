"""Elements and blocked scales to plain values: (element × scale) × global scale in float32, rounded once.

A thread takes 8 values from each of 4 rows, and a warp 256 consecutive values.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, BF16, F32, ceil_div
from gemm_amax_kernels.config.quantize import DequantizeConfig
from gemm_amax_kernels.scheduler import static as scheduler

THREAD_ROWS, THREAD_K, WARPS = 4, 8, 8
TILE_ROWS, TILE_K = WARPS * THREAD_ROWS, 32 * THREAD_K


@cute.jit
def launch(
    config: Constexpr[DequantizeConfig],
    elements: cute.Pointer,
    scales: cute.Pointer,
    global_scale: cute.Pointer,
    values: cute.Pointer,
    rows: Int32,
    k: Int32,
    global_step: Int32,
    stream: CUstream,
) -> None:
    """Both matrices are contiguous, and `k` is a multiple of 8.

    `global_scale` may be null. `global_step` is 1 if it has a value for each row, and 0 if it has one.
    """
    addresses = (elements.toint(), scales.toint(), global_scale.toint(), values.toint())
    kernel(config, *addresses, rows, k, global_step).launch(
        grid=(ceil_div(rows, TILE_ROWS) * ceil_div(k, TILE_K), 1, 1), block=(32 * WARPS, 1, 1), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[DequantizeConfig],
    elements: Int64,
    scales: Int64,
    global_scale: Int64,
    values: Int64,
    rows: Int32,
    k: Int32,
    global_step: Int32,
) -> None:
    blocking = config.format.blocking
    tile_row, tile_k = scheduler.divide(cute.arch.block_idx()[0], ceil_div(k, TILE_K))
    first_row = tile_row * TILE_ROWS + cute.arch.warp_idx() * THREAD_ROWS
    first_k = tile_k * TILE_K + cute.arch.lane_idx() * THREAD_K
    size = blocking.scale_bytes(1)
    atom, block = scheduler.divide(first_k // blocking.size * size, ATOM_BLOCKS)
    atoms = scales + Int64(atom) * ATOM_BYTES  # those of one long row may span more than 32 bits
    for index in cutlass.range_constexpr(THREAD_ROWS):
        row = first_row + index
        inside = (row < rows) & (first_k < k)
        group = (Int64(row) * Int64(k) + Int64(first_k)) >> 3  # of 8 values, which take `bits` bytes
        scale = memory.scale_address(atoms, rows, blocking.scale_bytes(k), row, block, Int32(0))
        whole = memory.load_factor(global_scale, cutlass.min(row, rows - 1) * global_step)
        words = memory.load("global.nc", elements + group * blocking.bits, blocking.bits, when=inside)
        words = scale_values(config, words, memory.load("global.nc", scale, size, when=inside)[0], whole)
        for start in cutlass.range_constexpr(0, len(words), 4):
            address = values + group * config.output.bits + 4 * start
            memory.store("global", address, words[start : start + 4], memory.CHUNK_BYTES, when=inside)


def scale_values(config: DequantizeConfig, words: list[Uint32], code: Uint32, whole: Float32) -> list[Uint32]:
    number = config.format.blocking.scale
    scale = convert.widen(
        *([code], F32) if number == F32 else ([convert.scale_to_bf16x2(code, number)], BF16)
    )[0]
    values = convert.widen(words, config.format.element)
    return convert.narrow(
        [convert.multiply(convert.multiply(v, scale), whole) for v in values], config.output
    )
