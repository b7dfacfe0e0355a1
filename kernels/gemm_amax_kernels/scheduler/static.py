"""Which tiles of C a CTA computes, and with whom it shares their operands.

The kernels are persistent: cluster i takes cluster tiles i, i + clusters, … and each of its CTAs one tile of
every cluster tile. All warps of a CTA walk that same sequence, so they need not tell each other where they
are.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, TileShape, WorkTile

# Patches are visited in bands this many tiles tall, column by column. The tiles in flight then form
# a block rather than a strip, and their operands are shared through L2.
BAND_TILES = 16


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """`divmod` for values that are not negative, which spares the rounding towards minus infinity."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def find_cluster_coord(schedule: Schedule) -> ClusterCoord:
    rank = cute.arch.block_idx_in_cluster()
    n, m = divide(rank, schedule.cluster_m)
    first_column = (Int32(1) << schedule.cluster_m) - 1
    everyone = (Int32(1) << schedule.ctas) - 1
    first_row, _ = divide(everyone, first_column)  # such as 0b1111 / 0b11 = 0b0101
    return ClusterCoord(rank, m, n, first_row << m, first_column << (n * schedule.cluster_m))


def first_cluster_tile() -> Int32:
    return cute.arch.cluster_idx()[0]


def place_in_bands(
    cluster_tile: Int32, rows: Int32, columns: Int32, band_height: Int32
) -> tuple[Int32, Int32]:
    """The row and the column of a matrix's `cluster_tile`-th cluster tile."""
    band, cluster_tile = divide(cluster_tile, band_height * columns)
    top = band * band_height
    across, down = divide(cluster_tile, cutlass.min(band_height, rows - top))
    return top + down, across


class StaticScheduler(NamedTuple):
    schedule: Schedule
    sizes: Sizes

    def cluster_coord(self) -> ClusterCoord:
        return find_cluster_coord(self.schedule)

    def cluster_tiles(self) -> tuple[Int32, Int32, Int32]:
        return first_cluster_tile(), self.schedule.cluster_tiles, self.schedule.clusters

    def tile(self, config: TileShape, cluster_coord: ClusterCoord, cluster_tile: Int32) -> WorkTile:
        """At the edge of C, it may lie wholly outside. Its CTA still loads for the others."""
        schedule, sizes = self
        batch, cluster_tile = divide(cluster_tile, schedule.cluster_tiles_m * schedule.cluster_tiles_n)
        band_height, _ = divide(Int32(BAND_TILES), schedule.cluster_m)
        down, across = place_in_bands(
            cluster_tile, schedule.cluster_tiles_m, schedule.cluster_tiles_n, band_height
        )
        m = (down * schedule.cluster_m + cluster_coord.m) * config.cta_rows
        n = (across * schedule.cluster_n + cluster_coord.n) * config.tile_n
        return WorkTile.of(batch, m, sizes.m, n, Int32(0), ceil_div(sizes.k, config.tile_k))

    def k_range(self, config: TileShape, tile: WorkTile) -> tuple[Int32, Int32]:
        return Int32(0), self.sizes.k


def launch_shape(schedule: Schedule) -> dict[str, tuple]:
    """The `grid` and `cluster` arguments of a launch."""
    ctas = schedule.ctas
    return {"grid": (schedule.clusters * ctas, 1, 1), "cluster": (ctas, 1, 1)}
