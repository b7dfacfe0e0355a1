"""Which tiles of C a CTA computes, and with whom it shares their operands.

The kernels are persistent: cluster i takes patches i, i + clusters, … and each of its CTAs one tile of
every patch. All warps of a CTA walk that same sequence, so they need not tell each other where they are.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32

from gemm_amax_kernels.config.arguments import Schedule

# Patches are visited in bands this many tiles tall, column by column. The tiles in flight then form
# a block rather than a strip, and their operands are shared through L2.
BAND_TILES = 16


class Seat(NamedTuple):
    """A CTA's place in its cluster. Ranks run along M first."""

    rank: Int32
    m: Int32
    n: Int32
    row: Int32  # bit mask of the CTAs with the same tile of A
    column: Int32  # bit mask of the CTAs with the same tile of B


class Tile(NamedTuple):
    """The first row and column of a CTA's tile, and its batch."""

    row: Int32
    column: Int32
    batch: Int32


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """`divmod` for values that are not negative, which spares the rounding towards minus infinity."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def find_seat(schedule: Schedule) -> Seat:
    rank = cute.arch.block_idx_in_cluster()
    n, m = divide(rank, schedule.cluster_m)
    first_column = (Int32(1) << schedule.cluster_m) - 1
    everyone = (Int32(1) << (schedule.cluster_m * schedule.cluster_n)) - 1
    first_row, _ = divide(everyone, first_column)  # such as 0b1111 / 0b11 = 0b0101
    return Seat(rank, m, n, first_row << m, first_column << (n * schedule.cluster_m))


def first_patch() -> Int32:
    return cute.arch.cluster_idx()[0]


def place_in_bands(patch: Int32, rows: Int32, columns: Int32, band_height: Int32) -> tuple[Int32, Int32]:
    """The row and the column of a matrix's `patch`-th patch."""
    band, patch = divide(patch, band_height * columns)
    top = band * band_height
    across, down = divide(patch, cutlass.min(band_height, rows - top))
    return top + down, across


def find_tile(schedule: Schedule, seat: Seat, patch: Int32, tile_m: int, tile_n: int) -> Tile:
    """In a patch at the edge of C, the tile may lie wholly outside. Its CTA still loads for the others."""
    batch, patch = divide(patch, schedule.patches_m * schedule.patches_n)
    band_height, _ = divide(Int32(BAND_TILES), schedule.cluster_m)
    down, across = place_in_bands(patch, schedule.patches_m, schedule.patches_n, band_height)
    row = (down * schedule.cluster_m + seat.m) * tile_m
    column = (across * schedule.cluster_n + seat.n) * tile_n
    return Tile(row, column, batch)


def launch_shape(schedule: Schedule) -> dict[str, tuple]:
    """The `grid` and `cluster` arguments of a launch."""
    ctas = schedule.cluster_m * schedule.cluster_n
    return {"grid": (schedule.clusters * ctas, 1, 1), "cluster": (ctas, 1, 1)}
