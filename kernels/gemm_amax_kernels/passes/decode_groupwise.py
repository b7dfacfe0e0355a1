"""Scale groupwise (K, N) fp8 weights, and write them as a K-major 16-bit matrix.

A thread turns 8 values of K × 8 of N in its registers. A warp reads 64 bytes of a line, and writes as many.
"""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.config.arguments import Sizes, Strides
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.passes import DecodeGroupwiseConfig
from gemm_amax_kernels.formats import groupwise
from gemm_amax_kernels.scheduler import static as scheduler

SQUARE = 8
TILE_N, TILE_K = 64, 256


@cute.jit
def launch(
    config: Constexpr[DecodeGroupwiseConfig],
    weights: cute.Pointer,
    scales: cute.Pointer,
    decoded: cute.Pointer,
    sizes: Sizes,
    group: Int32,
    strides: Strides,
    stream: CUstream,
) -> None:
    """`strides` are those of `decoded`, whose rows have room for a multiple of 8 values."""
    kernel(config, weights.toint(), scales.toint(), decoded.toint(), sizes, group, strides).launch(
        grid=(ceil_div(sizes.n, TILE_N) * ceil_div(sizes.k, TILE_K), 1, 1),
        block=(TILE_N * TILE_K // SQUARE**2, 1, 1),
        min_blocks_per_mp=2,
        preferred_smem_carveout=0,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[DecodeGroupwiseConfig],
    weights: Int64,
    scales: Int64,
    decoded: Int64,
    sizes: Sizes,
    group: Int32,
    strides: Strides,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    tile_k, tile_n = scheduler.divide(cute.arch.block_idx()[0], ceil_div(sizes.n, TILE_N))
    down, across = scheduler.divide(cute.arch.thread_idx()[0], TILE_N // SQUARE)
    k, n = tile_k * TILE_K + down * SQUARE, tile_n * TILE_N + across * SQUARE
    if (k < sizes.k) & (n < sizes.n):
        lines = [load_line(config, weights, scales, sizes, group, k + index, n) for index in range(SQUARE)]
        store_columns(
            config, lines, memory.line_address(decoded, strides, n, Int32(0)) + Int64(2 * k), strides
        )


def load_line(
    config: DecodeGroupwiseConfig,
    weights: Int64,
    scales: Int64,
    sizes: Sizes,
    group: Int32,
    k: Int32,
    n: Int32,
) -> list[Float32]:
    words = memory.load("global.nc", weights + Int64(k) * Int64(sizes.n) + Int64(n), SQUARE, when=k < sizes.k)
    address = groupwise.scale_address(scales, k, n, sizes.n, group)
    scale = memory.load("global.nc", address, 4, when=k < sizes.k)[0].bitcast(Float32)
    return [convert.multiply(value, scale) for word in words for value in groupwise.widen(word, config.byte)]


def store_columns(
    config: DecodeGroupwiseConfig, lines: list[list[Float32]], first: Int64, strides: Strides
) -> None:
    for index, column in enumerate(zip(*lines, strict=True)):
        memory.store(
            "global", first + index * strides.line, convert.narrow(list(column), config.output), 2 * SQUARE
        )
