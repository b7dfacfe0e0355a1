"""The main loop on the 16-bit tensor cores, for tokens that a pass has put in the narrow loop's order.

A lane reads its part of a whole k-tile of weights from the first of the k-tile's two stages.
"""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import warp_mma, wgmma
from gemm_amax_kernels.config.wide import TILE_K, WideConfig
from gemm_amax_kernels.formats.block_scaled import BlockScaled
from gemm_amax_kernels.formats.interface import Decoding
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler import split_k


@cute.jit
def multiply(
    config: Constexpr[WideConfig], acc: cute.Tensor, first_state: Int32, k_tiles: Int32, k_left: Int32
) -> None:
    acc.fill(0.0)
    offsets = list(map(BlockScaled(config.weights).offsets_in_row, layout.thread_rows(config)))
    for k_tile in cutlass.range(k_tiles, unroll=1):
        _k_tile(config, acc, first_state + 2 * k_tile, k_tile > 0, k_left - k_tile * TILE_K, offsets)
    wgmma.wait(0)
    layout.pipeline(config).release(first_state + 2 * k_tiles - 1, config.cluster)


@cute.jit
def multiply_in_chunks(
    config: Constexpr[WideConfig],
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    k: Int32,
    chunks: Int32,
) -> None:
    """All of K, with the very sums of the narrow kernel under so many splits."""
    acc.fill(0.0)
    sums = wgmma.accumulators(config.tile_tokens)
    for chunk in cutlass.range(chunks, unroll=1):
        first, end = split_k.bounds(k_tiles, chunk, chunks)
        multiply(config, sums, first_state + 2 * first, end - first, k - first * TILE_K)
        acc.store(acc.load() + sums.load())


def _k_tile(
    config: WideConfig, acc: cute.Tensor, state: Int32, follows_one: Boolean, k_left: Int32, offsets: list
) -> None:
    """Each half is decoded while the MMAs of the one before it run."""
    pipeline, format = layout.pipeline(config), BlockScaled(config.weights)
    stages = [layout.stage(config, state + half) for half in (0, 1)]

    def tokens(half: int) -> Callable[[int], list[Uint32]]:
        wgmma.wait(0)
        return warp_mma.reader(stages[half].tokens)

    pipeline.wait_full(state)
    loaded = format.read(stages[0].weights, stages[0].scales, k_left, offsets)
    for half, rows in enumerate(format.decode(loaded, config.operand, Decoding.IN_HALVES)):
        if half:
            pipeline.wait_full(state + 1)
        wgmma.multiply_registers(config.operand, acc, rows, stages[half].tokens)
        if half:
            format.add_outliers(loaded, config.operand, acc, tokens)
        wgmma.wait(1)
        pipeline.release(state + half - 1, config.cluster, when=True if half else follows_one)
