"""Persistent clusters take the table's tiles in turn. Each role of a CTA works them out by itself."""

from typing import NamedTuple

from cutlass import Int32

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import ATOM_ROWS, ceil_div
from gemm_amax_kernels.config.schedulers import StaticGroupedWork
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS, Tcgen05Config
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.static import BAND_TILES, StaticScheduler
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, WorkTile


class GroupedScheduler(NamedTuple):
    """Cluster tiles are the table's `entries` by `cluster_tiles_n`.

    A cluster is the CTAs of one tcgen05 MMA, or Hopper's that share their tokens.
    """

    work: StaticGroupedWork
    sizes: Sizes
    entries: Int32

    @property
    def schedule(self) -> Schedule:
        return self.work.schedule

    def cluster_coord(self) -> ClusterCoord:
        return scheduler.find_cluster_coord(self.schedule)

    def cluster_tiles(self) -> tuple[Int32, Int32, Int32]:
        return (
            scheduler.first_cluster_tile(),
            self.entries * self.schedule.cluster_tiles_n,
            self.schedule.clusters,
        )

    def tile(
        self, config: Tcgen05Config | DenseConfig, cluster_coord: ClusterCoord, cluster_tile: Int32
    ) -> WorkTile:
        """On tcgen05, each entry has atoms of A's scales to itself."""
        band = Int32(BAND_TILES // config.ctas_per_mma)
        entry, across = scheduler.place_in_bands(
            cluster_tile, self.entries, self.schedule.cluster_tiles_n, band
        )
        expert, first_line, end_line = tables.find(self.work.table, entry)
        start, half = expert * self.sizes.n, cluster_coord.m * CTA_ROWS
        side_by_side = self.schedule.cluster_n if isinstance(config, DenseConfig) else 1
        weight_row = (start & -ATOM_ROWS) + across * side_by_side * config.tile_n
        has_weights = (expert < self.sizes.l) & (weight_row - start < self.sizes.n)  # if any CTA has
        if isinstance(config, DenseConfig):
            weight_row += cluster_coord.n * config.tile_n
        k_tiles = ptx.select(has_weights, ceil_div(self.sizes.k, config.tile_k), Int32(0))
        tile = WorkTile.in_group(expert, first_line + half, end_line, weight_row, weight_row - start, k_tiles)
        return tile._replace(scale_row=entry * config.tile_m + half)

    def k_range(self, config: Tcgen05Config, tile: WorkTile) -> tuple[Int32, Int32]:
        return Int32(0), ptx.select(tile.k_tiles > 0, self.sizes.k, Int32(0))


# For a kernel that is built with groups and without.
Work = Schedule | StaticGroupedWork
Scheduler = StaticScheduler | GroupedScheduler


def schedule_of(work: Work) -> Schedule:
    return work.schedule if isinstance(work, StaticGroupedWork) else work


def scheduler_of(work: Work, sizes: Sizes) -> Scheduler:
    if isinstance(work, StaticGroupedWork):
        return GroupedScheduler(work, sizes, tables.count(work.table))
    return StaticScheduler(work, sizes)
