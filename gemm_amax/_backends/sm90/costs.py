"""How long each route takes, in microseconds. Only the order of the estimates matters."""

from typing import NamedTuple

from api_base.device import Device
from gemm_amax import _heuristics
from gemm_amax._problem import Problem, Tiling
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import ceil_div
from gemm_amax_kernels.sm90.streaming.config import (
    MAX_SPLITS,
    STEP_K,
    TILE_TOKENS,
    TILE_WEIGHTS,
    GroupedWeights,
    ScaledWeights,
    StreamConfig,
)


class Streaming(NamedTuple):
    time: float
    tile_tokens: int
    splits: int


def dense(problem: Problem, sm_count: int) -> float:
    m, n, k, l = problem.sizes
    moved = l * (n + (0 if problem.plain_a else m)) * k * (2 + problem.blocking.bits / 8)
    return 6 + moved / 4e6 + _heuristics.sm90_tile_times(problem.sizes, Tiling(), sm_count) * (2 + k * 0.0098)


def fast(problem: Problem, sm_count: int) -> float:
    m, n, k, l = problem.sizes
    moved = l * (m + n) * k * (1 + problem.blocking.bits / 8)
    return (
        6
        + moved / 4e6
        + _heuristics.sm90_tile_times(problem.sizes, Tiling((128, 256)), sm_count) * (2 + k * 0.0056)
    )


def streaming(weights: ScaledWeights | GroupedWeights, sizes: Sizes, device: Device) -> Streaming:
    steps = ceil_div(sizes.k, STEP_K)

    def option(tile: int, splits: int) -> Streaming:
        per_sm = 1
        ctas = ceil_div(sizes.m, tile) * ceil_div(sizes.n, TILE_WEIGHTS) * sizes.l * splits
        step = {8: 0.55, 16: 0.6, 32: 0.65, 64: 0.8, 128: 0.75}[tile]
        return Streaming(
            4 + ceil_div(ctas, per_sm * device.sm_count) * (3 + ceil_div(steps, splits) * step), tile, splits
        )

    return min(
        option(tile, splits) for tile in TILE_TOKENS for splits in range(1, min(MAX_SPLITS, steps) + 1)
    )
