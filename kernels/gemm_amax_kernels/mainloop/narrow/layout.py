"""Which part of the product a CTA has, and where its stages are."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.barriers import Ring
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import STEP_K, TILE_WEIGHTS, StreamConfig, Work
from gemm_amax_kernels.scheduler import static as scheduler


class Place(NamedTuple):
    """A cluster has one tile. Each of its CTAs has `steps` steps along K, from `first_step` on."""

    token_row: Int32
    weight_row: Int32
    batch: Int32
    first_step: Int32
    steps: Int32


class Stage(NamedTuple):
    tokens: Int32
    weights: Int32
    scales: Int32


def count_tiles(config: StreamConfig, sizes: Sizes, work: Work) -> tuple[Int32, Int32]:
    return ceil_div(sizes.m * work.parts, config.tile_tokens), ceil_div(sizes.n, TILE_WEIGHTS)


def find_place(config: StreamConfig, sizes: Sizes, work: Work) -> Place:
    """Tiles with the same weights run together, so those come from memory once."""
    token_tiles, weight_tiles = count_tiles(config, sizes, work)
    rest, token_tile = scheduler.divide(cute.arch.cluster_idx()[0], token_tiles)
    batch, weight_tile = scheduler.divide(rest, weight_tiles)
    split, steps = cute.arch.block_idx_in_cluster(), ceil_div(sizes.k, STEP_K)
    first, end = (scheduler.divide(steps * each, work.splits)[0] for each in (split, split + 1))
    return Place(token_tile * config.tile_tokens, weight_tile * TILE_WEIGHTS, batch, first, end - first)


def ring(config: StreamConfig) -> Ring:
    return Ring(memory.shared_base() + config.barrier_offset, config.stages)


def landings(config: StreamConfig) -> Ring:
    """Only its "full" barriers exist. They count a stage's tokens, if those are still to be reordered."""
    return Ring(ring(config).end(), config.landings)


def stage(config: StreamConfig, turn: Int32) -> Stage:
    base, index = memory.shared_base(), ring(config).stage(turn)
    return Stage(
        base + index * config.token_bytes,
        base + config.weight_offset + index * config.weight_bytes,
        base + config.scale_offset + index * config.weights.scale_bytes,
    )
