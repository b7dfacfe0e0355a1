"""The static scheduler of the persistent kernels: clusters take the cluster tiles of C in turn."""

from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.formats import ceil_div

Shape = tuple[int, int]


def schedule(sizes: Sizes, cta_tile: Shape, cluster: Shape, resident_clusters: int) -> Schedule:
    down, across = ceil_div(sizes.m, cta_tile[0] * cluster[0]), ceil_div(sizes.n, cta_tile[1] * cluster[1])
    tiles = down * across * sizes.l
    return Schedule(*cluster, min(tiles, resident_clusters), down, across, tiles)
