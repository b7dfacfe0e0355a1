"""The main loop on the 16-bit tensor cores: a warp decodes its 16 weights of a stage, and multiplies them."""

import functools
from collections.abc import Callable
from types import ModuleType

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import barriers, warp_mma, wgmma
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.narrow import TILE_K, NarrowConfig
from gemm_amax_kernels.formats.interface import Decoding
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.narrow import layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile


def multiplier(config: NarrowConfig) -> ModuleType:
    return wgmma if config.uses_wgmma else warp_mma


def accumulators(config: NarrowConfig) -> cute.Tensor:
    return multiplier(config).accumulators(config.tile_tokens)


def thread_rows(config: NarrowConfig, warp: Int32) -> tuple[Int32, Int32]:
    """The rows of the tile whose sums the thread has."""
    return format_of(config.weights).thread_rows(warp)


def find_offsets(config: NarrowConfig, warp: Int32) -> tuple:
    """Where in a stage the lane reads its weights, and its tokens."""
    return format_of(config.weights).find_offsets(warp), 0 if config.uses_wgmma else warp_mma.find_offset()


def in_tile(config: NarrowConfig, offsets: tuple, tile: WorkTile, sizes: Sizes) -> tuple:
    return format_of(config.weights).in_tile(offsets[0], tile, sizes), offsets[1]


@cute.jit
def multiply(
    config: Constexpr[NarrowConfig], acc: cute.Tensor, states: tuple, offsets: tuple, k: Int32
) -> None:
    """A tensor pads its scales with zeros, so every k-tile counts as whole, unless another expert follows."""
    for state in cutlass.range(states[0], states[1], config.consumer_groups, unroll=1):
        is_cut = cutlass.const_expr(config.weights.is_transposed)
        k_left = k - (state - states[0]) * TILE_K if is_cut else Int32(TILE_K)
        multiply_k_tile(config, acc, state, k_left, offsets)
    drain(config)


def multiply_k_tile(
    config: NarrowConfig, acc: cute.Tensor, state: Int32, k_left: Int32, offsets: tuple
) -> None:
    """Each line of K is decoded while the MMAs of the one before it run."""
    pipeline = layout.pipeline(config)
    pipeline.wait_full(state)
    format, stage = format_of(config.weights), layout.stage(config, state)
    loaded = format.read(stage.weights, stage.scales, k_left, offsets[0])
    how = Decoding.TOGETHER if config.tile_tokens == 8 else Decoding.IN_HALVES
    for line, rows in enumerate(format.decode(loaded, config.operand, how)):
        tokens = layout.token_line(config, state, line) + offsets[1]
        multiplier(config).multiply_registers(config.operand, acc, rows, tokens)
        multiplier(config).wait(1)
        if (
            config.uses_wgmma and line == 0
        ):  # so the last MMAs of the consumer group's previous stage are done
            previous = state - config.consumer_groups
            barriers.arrive(pipeline.empty(previous), when=(cute.arch.lane_idx() == 0) & (previous >= 0))
    format.add_outliers(loaded, config.operand, acc, functools.partial(_tokens, config, state))
    if not config.uses_wgmma:
        barriers.arrive(
            pipeline.empty(state), when=None if config.has_own_table else cute.arch.lane_idx() == 0
        )


def _tokens(config: NarrowConfig, state: Int32, line: int) -> Callable[[int], list[Uint32]]:
    drain(config)
    return warp_mma.reader(layout.token_line(config, state, line))


def drain(config: NarrowConfig) -> None:
    multiplier(config).wait(0)
