"""The main loop on the 16-bit tensor cores: a warp decodes its 16 weights of a stage, and multiplies them."""

from types import ModuleType

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gemm_amax_kernels.arch import barriers, warp_mma, wgmma
from gemm_amax_kernels.config.narrow import STEP_K, NarrowConfig
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.narrow import layout


def _multiplier(config: NarrowConfig) -> ModuleType:
    return wgmma if config.uses_wgmma else warp_mma


def accumulators(config: NarrowConfig) -> cute.Tensor:
    return _multiplier(config).accumulators(config.tile_tokens)


def thread_rows(config: NarrowConfig, warp: Int32) -> tuple[Int32, Int32]:
    """The rows of the tile whose sums the thread has."""
    return format_of(config.weights).thread_rows(warp)


def find_offsets(config: NarrowConfig, warp: Int32) -> tuple:
    """Where in a stage the lane reads its weights, and its tokens."""
    return format_of(config.weights).find_offsets(warp), 0 if config.uses_wgmma else warp_mma.find_offset()


@cute.jit
def multiply(config: Constexpr[NarrowConfig], acc: cute.Tensor, turns: tuple, offsets: tuple) -> None:
    """Every step counts as whole, since a tensor pads its scales with zeros."""
    for turn in cutlass.range(turns[0], turns[1], config.crews, unroll=1):
        multiply_step(config, acc, turn, Int32(STEP_K), offsets)
    drain(config)


def multiply_step(config: NarrowConfig, acc: cute.Tensor, turn: Int32, k_left: Int32, offsets: tuple) -> None:
    """Each line of K is decoded while the MMAs of the one before it run."""
    ring = layout.ring(config)
    ring.wait_full(turn)
    format, stage = format_of(config.weights), layout.stage(config, turn)
    loaded = format.read(stage.weights, stage.scales, k_left, offsets[0])
    for line, rows in enumerate(format.decode(loaded, config.operand, config.tile_tokens == 8)):
        tokens = layout.token_line(config, turn, line) + offsets[1]
        _multiplier(config).multiply_registers(config.operand, acc, rows, tokens)
        _multiplier(config).wait(1)
        if config.uses_wgmma and line == 0:  # so the last MMAs of the crew's previous stage are done
            previous = turn - config.crews
            barriers.arrive(ring.empty(previous), when=(cute.arch.lane_idx() == 0) & (previous >= 0))
    if not config.uses_wgmma:
        barriers.arrive(ring.empty(turn), when=None if config.has_own_table else cute.arch.lane_idx() == 0)


def drain(config: NarrowConfig) -> None:
    _multiplier(config).wait(0)
