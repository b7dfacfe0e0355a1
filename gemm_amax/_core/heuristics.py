"""Which tile and cluster shape a product gets, and the schedule that follows. Plain Python."""

import functools
import itertools

from gemm_amax._core.problem import Tiling
from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import TILE_TOKENS as STREAMING_TILES
from gemm_amax_kernels.config.wide import TILE_TOKENS as WIDE_TILES

Shape = tuple[int, int]

SM100_TILES = ((256, 256), (256, 128), (128, 128))
SM90_TILES = ((128, 256), (128, 128))
# The time of a 128×128 tile as a part of a 128×256 one. It is over a half because the narrow tile reads
# a third more from shared memory for each product.
_SM90_NARROW_TILE_TIME = 0.58


def bound_of_rows(m: int) -> int:
    """The most rows that take as many tiles as `m` do, so that one plan serves them all.

    The streaming kernel counts its tiles as it is launched. They matter to the choice alone, and only if few.
    """
    tiles = (*WIDE_TILES, next((tile for tile in STREAMING_TILES if 8 * tile >= m), STREAMING_TILES[-1]))
    return m + min([-m % tile for tile in tiles])


def _count_tiles(sizes: Sizes, tile: Shape) -> Shape:
    return ceil_div(sizes.m, tile[0]), ceil_div(sizes.n, tile[1])


def schedule(sizes: Sizes, cta_tile: Shape, cluster: Shape, resident_clusters: int) -> Schedule:
    patches_m, patches_n = _count_tiles(sizes, (cta_tile[0] * cluster[0], cta_tile[1] * cluster[1]))
    patches = patches_m * patches_n * sizes.l
    return Schedule(*cluster, min(patches, resident_clusters), patches_m, patches_n, patches)


@functools.lru_cache(1024)
def _best_sm90(rows: int, columns: int, l: int, request: Tiling, sm_count: int) -> tuple[float, Shape, Shape]:
    """For a C of `rows` × `columns` tiles of 128×128."""
    tiles = [(128, request.tile[1])] if request.tile else SM90_TILES
    # In order of preference: sharing the wider operand saves the most traffic from L2.
    clusters = [(2, 1), (1, 2), (1, 1)]
    if hint := request.cluster:
        clusters = [(2, 1) if hint[0] > 1 else (1, min(hint[1], 2))]

    def cost(choice: tuple[Shape, Shape]) -> tuple[float, int]:
        """Between equals, the one with fewer tiles outside C: TMA is slow to fill those with zeros."""
        tile, cluster = choice
        ctas = cluster[0] * cluster[1]
        plan = schedule(Sizes(128 * rows, 128 * columns, 0, l), tile, cluster, max(1, sm_count // ctas))
        waves = ceil_div(plan.patches, plan.clusters)
        return waves * (1 if tile[1] == 256 else _SM90_NARROW_TILE_TIME), plan.patches * ctas

    best = min(itertools.product(tiles, clusters), key=cost)
    return cost(best)[0], *best


def sm90_tile_times(sizes: Sizes, request: Tiling, sm_count: int) -> float:
    """How long the dense kernel takes, in the time of one 128×256 tile."""
    return _best_sm90(*_count_tiles(sizes, (128, 128)), sizes.l, request, sm_count)[0]


def choose_sm90(sizes: Sizes, request: Tiling, sm_count: int) -> tuple[Shape, Shape]:
    """The fewest waves win. A request is a hint: Hopper's tiles have 128 rows, its clusters up to 2 CTAs."""
    return _best_sm90(*_count_tiles(sizes, (128, 128)), sizes.l, request, sm_count)[1:]


def choose_sm100(sizes: Sizes, request: Tiling) -> tuple[Shape, Shape]:
    """A request is followed. Otherwise large products get CTA pairs, which halve each SM's traffic for B."""
    wide, narrow, single = SM100_TILES
    may_pair = request.cluster is None or request.cluster[0] % 2 == 0
    if request.tile:
        tile = request.tile
    elif may_pair and sizes.m >= 512 and sizes.n >= 256:
        tile = wide
    else:
        tile = narrow if may_pair and sizes.m > 128 else single
    return tile, request.cluster or (tile[0] // 128, 1)
