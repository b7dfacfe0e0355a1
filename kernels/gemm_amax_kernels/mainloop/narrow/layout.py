"""Where the stages are."""

from typing import NamedTuple

from cutlass import Int32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.barriers import Ring
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.config.narrow import STEP_K, NarrowConfig

LINES_PER_STEP = 2 * STEP_K // LINE_BYTES  # of a 16-bit token


class Stage(NamedTuple):
    tokens: Int32
    weights: Int32
    scales: Int32


def ring(config: NarrowConfig) -> Ring:
    return Ring(memory.shared_base() + config.barrier_offset, config.stages)


def landings(config: NarrowConfig) -> Ring:
    """Only its "full" barriers exist. They count a stage's tokens, if those are still to be reordered."""
    return Ring(ring(config).end(), config.landings)


def stage(config: NarrowConfig, turn: Int32) -> Stage:
    base, index = memory.shared_base(), ring(config).stage(turn)
    return Stage(
        base + index * config.token_bytes,
        base + config.weight_offset + index * config.weight_bytes,
        base + config.scale_offset + index * config.weights.scale_bytes,
    )


def token_line(config: NarrowConfig, turn: Int32, line: int) -> Int32:
    return stage(config, turn).tokens + line * config.tile_tokens * LINE_BYTES
