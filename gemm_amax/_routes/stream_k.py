"""The ways in which a persistent kernel's clusters can cut the tiles of its last wave along K."""

from collections.abc import Iterator
from typing import NamedTuple

from gemm_amax._core import cost
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.schedulers import Shares

_LEAVING = 0.0105  # µs for each 128 sums of a tile, in which a CTA writes them
_BAND_TILES = 8


class Grid(NamedTuple):
    """Of cluster tiles: a matrix's along its tokens and along its weights, and those of the batch."""

    down: int
    across: int
    k_tiles: int
    cluster_tiles: int


class Sharing(NamedTuple):
    """So many `gangs`, whose `members` share some cluster `tiles`. The last has `lead` k-tiles more."""

    gangs: int = 0
    members: int = 1
    tiles: int = 0
    lead: int = 0


def sharings(grid: Grid, clusters: int, lead: int) -> Iterator[Sharing]:
    """Ways to deal with a last wave that would leave clusters idle."""
    yield Sharing()
    if rest := grid.cluster_tiles % clusters:
        if (members := min(clusters // rest, grid.k_tiles - lead)) > 1:
            yield Sharing(rest, members, 1, lead)
        if clusters % rest and rest * grid.k_tiles >= clusters:
            yield Sharing(1, clusters, rest)


def efforts(
    row: str, width: int, grid: Grid, clusters: int, read: int
) -> Iterator[tuple[Sharing, cost.Effort]]:
    """Of each way, for tiles of 128 × `width` sums."""
    for sharing in sorted(sharings(grid, clusters, round(width * _LEAVING / cost.CONSTANTS[row].k_tile))):
        gangs, members, tiles, lead = sharing
        waves = ceil_div(grid.cluster_tiles - gangs * tiles, clusters)
        k_tiles, partials = float(waves * grid.k_tiles), 0
        if gangs:
            waves += 1
            k_tiles += (
                (grid.k_tiles - lead) / members if tiles == 1 else ceil_div(tiles * grid.k_tiles, members)
            )
            partials = members - 1 if tiles == 1 else ceil_div(members, tiles)
        yield sharing, cost.Effort(row, waves, k_tiles / waves, 0, int(gangs > 0), partials, read)


def share_out(grid: Grid, sharing: Sharing, clusters: int) -> Shares:
    gangs, members, tiles, lead = sharing
    whole, sharers, span = grid.cluster_tiles - gangs * tiles, gangs * members, tiles * grid.k_tiles
    used = max(min(whole, clusters), sharers)
    return Shares(used, *grid[:3], whole, sharers, members, span, *divmod(span - lead, members), _BAND_TILES)
