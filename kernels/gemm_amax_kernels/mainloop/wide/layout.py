"""Where the stages are, and which weights of a stage a thread has."""

from typing import NamedTuple, cast

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.wide import TILE_WEIGHTS, WideConfig
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.formats.transposed import Transposed


class Stage(NamedTuple):
    tokens: Int32
    weights: Int32
    scales: Int32


def pipeline(config: WideConfig) -> Pipeline:
    return Pipeline(memory.shared_base() + config.barrier_offset, config.stages)


def staging(config: WideConfig) -> Int32:
    return memory.shared_base()


def stage(config: WideConfig, state: Int32) -> Stage:
    index, tokens = pipeline(config).stage(state), staging(config) + config.staging_bytes
    weights = tokens + config.stages * config.token_bytes
    scales = weights + config.slots * config.weight_bytes
    slot = Int32(Uint32(state) // config.stages_per_slot % config.slots) if config.reordered else index
    return Stage(
        tokens + index * config.token_bytes,
        weights + slot * config.weight_bytes,
        scales + slot * config.scale_bytes,
    )


def transposed(config: WideConfig) -> Transposed:
    return cast(Transposed, format_of(config.weights))


def first_weight(config: NarrowConfig | WideConfig) -> Int32:
    """A thread has this row of the tile and the next, which are neighbours in a row of C."""
    if config.weights.is_transposed:
        return format_of(config.weights).thread_rows(cute.arch.thread_idx()[0] >> 5)[0]
    return (cute.arch.thread_idx()[0] >> 1) & (TILE_WEIGHTS - 2)


def own_pair(config: WideConfig) -> Int32:
    """Which of its warpgroup's 32 pairs of rows those are."""
    if config.weights.is_transposed:
        return (first_weight(config) >> 1) & 31
    return (cute.arch.thread_idx()[0] >> 2) % 32


def is_swapped(config: NarrowConfig | WideConfig) -> Boolean:
    """Whether the second of them serves as wgmma's upper row.

    Even rows alone would lie in half of the banks. So quads take turns, as do quads that are 4 apart.
    """
    if config.weights.is_transposed:
        return Boolean(False)
    quad = cute.arch.lane_idx() >> 2
    return ((quad ^ (quad >> 2)) & 1) != 0


def thread_rows(config: NarrowConfig | WideConfig) -> tuple[Int32, Int32]:
    """The upper and the lower row."""
    upper = first_weight(config) + Int32(is_swapped(config))
    return upper, upper ^ 1
