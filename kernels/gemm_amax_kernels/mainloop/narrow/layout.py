"""Where the stages are."""

from typing import NamedTuple

from cutlass import Int32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.config.narrow import TILE_WEIGHTS, NarrowConfig
from gemm_amax_kernels.scheduler.work_tile import WorkTile


class Stage(NamedTuple):
    tokens: Int32
    weights: Int32
    scales: Int32


def pipeline(config: NarrowConfig) -> Pipeline:
    return Pipeline(memory.shared_base() + config.barrier_offset, config.stages)


def landings(config: NarrowConfig) -> Pipeline:
    """Only its "full" barriers exist. They count a stage's tokens, if those are still to be reordered."""
    return Pipeline(pipeline(config).end(), config.landings)


def stage(config: NarrowConfig, state: Int32, nth: int = 0) -> Stage:
    """With its `nth` tile of weights."""
    base, index = memory.shared_base(), pipeline(config).stage(state)
    slot = index * config.weight_tiles + nth
    return Stage(
        base + index * config.token_bytes,
        base + config.weight_offset + slot * config.weight_bytes,
        base + config.scale_offset + slot * config.weights.scale_bytes,
    )


def nth_tile(tile: WorkTile, nth: Int32 | int) -> WorkTile:
    return tile._replace(n=tile.n + nth * TILE_WEIGHTS, column=tile.column + nth * TILE_WEIGHTS)


def token_line(config: NarrowConfig, state: Int32, line: int) -> Int32:
    return stage(config, state).tokens + line * config.tile_tokens * LINE_BYTES
