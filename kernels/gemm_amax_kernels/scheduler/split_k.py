"""A cluster has one tile, and each of its CTAs one split of K. They add their sums in shared memory."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from gemm_amax_kernels.arch import barriers
from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import TILE_WEIGHTS, NarrowConfig
from gemm_amax_kernels.config.schedulers import SplitKWork
from gemm_amax_kernels.config.tcgen05 import Tcgen05Config
from gemm_amax_kernels.scheduler.static import divide
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, TileShape, WorkTile

Config = NarrowConfig | Tcgen05Config


def _count_tiles(config: Config, sizes: Sizes, work: SplitKWork) -> tuple[Int32, Int32]:
    """A tcgen05 tile has all the tokens."""
    is_narrow = isinstance(config, NarrowConfig)
    token_tiles = ceil_div(sizes.m, config.tile_tokens) if is_narrow else Int32(1)
    return token_tiles, ceil_div(sizes.n, TILE_WEIGHTS)


def launch_shape(config: Config, sizes: Sizes, work: SplitKWork) -> dict[str, object]:
    token_tiles, weight_tiles = _count_tiles(config, sizes, work)
    return {
        "grid": (token_tiles * weight_tiles * sizes.l * work.splits, 1, 1),
        "cluster": (work.splits, 1, 1),
    }


def bounds(k_tiles: Int32, split: Int32, splits: Int32) -> list[Int32]:
    """Its first k-tile, and its end."""
    return [divide(k_tiles * each, splits)[0] for each in (split, split + 1)]


def find_tile(config: Config, sizes: Sizes, work: SplitKWork) -> WorkTile:
    """Tiles with the same weights run together, so those come from memory once."""
    token_tiles, weight_tiles = _count_tiles(config, sizes, work)
    rest, token_tile = divide(cute.arch.cluster_idx()[0], token_tiles)
    batch, weight_tile = divide(rest, weight_tiles)
    split, k_tiles = cute.arch.block_idx_in_cluster(), ceil_div(sizes.k, config.tile_k)
    first, end = bounds(k_tiles, split, work.splits)
    m, n = token_tile * config.tile_tokens, weight_tile * TILE_WEIGHTS
    return WorkTile.of(batch, m, sizes.m, n, first, end - first)


def init(config: NarrowConfig) -> None:
    """It has no barriers."""


def start(config: NarrowConfig, sizes: Sizes, work: SplitKWork) -> WorkTile:
    """Each role waits for the kernel before by itself, as late as it can."""
    tile = find_tile(config, sizes, work)
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_launch_dependents()
    return tile


def produce(
    config: NarrowConfig, tile: WorkTile, load_tile: Callable, sources: tuple, sizes: Sizes, work: SplitKWork
) -> None:
    load_tile(config, sources, tile, Int32(0))


def end_producers() -> None:
    """They take part in the consumers' exchange of sums."""
    cute.arch.sync_warp()
    barriers.meet_cluster()
    cute.arch.cluster_arrive_relaxed()


def end() -> None:
    """A CTA's sums must stay until the others have read them."""
    cute.arch.cluster_wait()


def alone() -> Schedule:
    """The CTAs of a cluster share no operand."""
    return Schedule(*[Int32(1)] * len(Schedule._fields))


class SwappedScheduler(NamedTuple):
    """The CTA's one tile, for a main loop whose A is the weights."""

    own: WorkTile
    k: Int32

    @property
    def schedule(self) -> Schedule:
        return alone()

    def cluster_coord(self) -> ClusterCoord:
        rank = cute.arch.block_idx_in_cluster()
        return ClusterCoord(rank, Int32(0), Int32(0), Int32(1) << rank, Int32(1) << rank)

    def cluster_tiles(self) -> tuple[Int32, Int32, Int32]:
        return Int32(0), Int32(1), Int32(1)

    def tile(self, config: TileShape, cluster_coord: ClusterCoord, cluster_tile: Int32) -> WorkTile:
        return self.own._replace(m=self.own.n, n=Int32(0), scale_row=self.own.n)

    def k_range(self, config: TileShape, tile: WorkTile) -> tuple[Int32, Int32]:
        end_k = cutlass.min(tile.k_end * config.tile_k, self.k)
        return tile.k_begin * config.tile_k, end_k
