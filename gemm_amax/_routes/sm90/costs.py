"""How long each route takes, in microseconds. Only the order of the estimates matters.

The constants are fitted to timings of every route, token tile and split on an H200, from CUDA graphs.
"""

import functools
import math
from typing import NamedTuple

from api_base.device import Device
from api_base.occupancy import resident_clusters
from gemm_amax._core import heuristics
from gemm_amax._core.problem import Tiling
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import MAX_SPLITS, STEP_K, TILE_WEIGHTS

_BYTES_PER_MICROSECOND = 4e6
_LAUNCHES, _PASS = 3.0, 1.0
# One 128×256 tile of the dense kernel: its epilogue, and each value of K by the operands' width in bytes.
_DENSE_TILE, _DENSE_K = 2.0, {2: 0.0096, 1: 0.006}
# One CTA of the streaming kernel, by its token tile: its start and end, and each step of K.
STREAMING = {128: (3.4, 0.76), 64: (2.8, 0.54), 32: (1.6, 0.45), 16: (1.1, 0.39), 8: (1.0, 0.36)}
_SPLIT = 0.1
GROUPWISE_DECODING = 0.25  # added to each step
REORDERING, SPARED_LAUNCH = 0.001, 1.5  # added to each step for each token, and what that saves


class Streaming(NamedTuple):
    time: float
    tile_tokens: int
    splits: int


def rewriting(moved_bits: int) -> float:
    """The pass over A."""
    return _PASS + moved_bits / 8 / _BYTES_PER_MICROSECOND


def dense(
    sizes: Sizes, rows: int, stored_bits: int, operand_bytes: int, tiling: Tiling, sm_count: int
) -> float:
    """The pass that rewrites `rows` rows of each batch's operands, and then the GEMM."""
    k = sizes.k
    moved = sizes.l * rows * k * (operand_bytes + stored_bits / 8)
    tiles = heuristics.sm90_tile_times(sizes, tiling, sm_count)
    return _LAUNCHES + moved / _BYTES_PER_MICROSECOND + tiles * (_DENSE_TILE + k * _DENSE_K[operand_bytes])


def streaming(sizes: Sizes, device: Device, decoding: float = 0.0, largest_tile: int = 128) -> Streaming:
    """The best token tile and number of splits. `sizes.m` counts rows of the token matrix."""
    m, n, k, l = sizes
    steps, weight_tiles = ceil_div(k, STEP_K), ceil_div(n, TILE_WEIGHTS) * l
    best = (math.inf, 0, 0)
    for tile in STREAMING:
        if tile > largest_tile:
            continue
        tiles = ceil_div(m, tile) * weight_tiles
        # Once a tile loses even with every SM busy, so do the smaller ones. A new M must be quick to plan.
        if tiles * steps * STREAMING[tile][1] >= best[0] * device.sm_count:
            break
        best = min(best, _best_splits(tile, tiles, steps, decoding, device))
    return Streaming(best[0] + _LAUNCHES + 3 * l * m * k / _BYTES_PER_MICROSECOND, *best[1:])


@functools.lru_cache(1024)
def _best_splits(
    tile: int, tiles: int, steps: int, decoding: float, device: Device
) -> tuple[float, int, int]:
    ends, step = STREAMING[tile]
    return min(
        (
            ceil_div(tiles, clusters)
            * (ends + _SPLIT * splits + ceil_div(steps, splits) * (step + decoding)),
            tile,
            splits,
        )
        for splits, clusters in enumerate(_resident_clusters(device)[:steps], 1)
        if clusters
    )


@functools.cache
def _resident_clusters(device: Device) -> list[int]:
    return [resident_clusters(device, (splits, 1)) for splits in range(1, MAX_SPLITS + 1)]
