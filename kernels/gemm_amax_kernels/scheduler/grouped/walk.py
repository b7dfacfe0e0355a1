"""The tiles of ragged groups that a CTA computes. Each of its three roles works them out."""

from typing import NamedTuple

from cutlass import Int32, Int64

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS, ceil_div
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS, MainLoop
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.grouped.schedule import Tile
from gemm_amax_kernels.scheduler.static import BAND_TILES, Seat
from gemm_amax_kernels.scheduler.walk import Job


class RaggedWalk(NamedTuple):
    """Patches form a matrix of the table's `entries` by `patches_n`. A cluster is the CTAs of one MMA."""

    schedule: Schedule
    sizes: Sizes
    table: Int64
    entries: Int32

    def seat(self) -> Seat:
        return scheduler.find_seat(self.schedule)

    def patches(self) -> tuple[Int32, Int32, Int32]:
        return scheduler.first_patch(), self.entries * self.schedule.patches_n, self.schedule.clusters

    def find(self, config: MainLoop, seat: Seat, patch: Int32) -> tuple[Tile, Int32]:
        """The tile, and the first row of its realigned scales."""
        band = Int32(BAND_TILES // config.ctas_per_mma)
        entry, across = scheduler.place_in_bands(patch, self.entries, self.schedule.patches_n, band)
        expert, first_line, end_line = tables.find(self.table, entry)
        start, half = expert * self.sizes.n, seat.m * CTA_ROWS
        weight_row = (start & -ATOM_ROWS) + across * config.tile_n
        has_weights = (expert < self.sizes.l) & (weight_row - start < self.sizes.n)
        steps = ptx.select(has_weights, ceil_div(self.sizes.k, config.tile_k), Int32(0))
        tile = Tile(expert, first_line + half, end_line, weight_row, weight_row - start, steps)
        return tile, entry * config.tile_m + half

    def job(self, config: MainLoop, seat: Seat, patch: Int32) -> Job:
        tile, scale_row = self.find(config, seat, patch)
        corner = scheduler.Tile(tile.first_line, tile.weight_row, Int32(0))
        return Job(corner, scale_row, Int32(0), ptx.select(tile.steps > 0, self.sizes.k, Int32(0)))
