"""Which token tile the wide kernel gets, how its work is shared out, and how long that takes, in µs.

The constants are fitted as those of `costs` are.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.wide import PAIR, STEP_K, TILE_TOKENS, TILE_WEIGHTS, Shares

# The bits of the tensor cores' operands, of the stored weights and of C, and whether there is an amax.
Kind = tuple[int, int, int, bool]
_START, _SHARING = 2.4, 1.4
CLEARING = 3.0  # of a new amax, if no pass does it: a memset keeps the kernel from starting early
# One step of each token tile, by the first two of those.
_STEP = {
    (16, 4): (0.93, 1.04, 1.19, 1.32),
    (16, 8): (0.96, 1.05, 1.19, 1.33),
    (8, 4): (0.59, 0.67, 0.85, 0.93),
    (8, 8): (0.64, 0.71, 0.86, 1.03),
}
# For each token of a tile: storing C by its bits, leaving partial sums, and collecting one cluster's.
_STORE, _LEAVE, _COLLECT = {16: 0.005, 8: 0.012, 32: 0.016}, 0.0105, 0.0046
_AMAX = 0.004  # for each token too
_BAND_TILES = 8


class Choice(NamedTuple):
    time: float
    tile_tokens: int
    shares: Shares


class Grid(NamedTuple):
    token_tiles: int
    weight_pairs: int
    steps: int
    patches: int


class Sharing(NamedTuple):
    """Each of the `gangs` has `members` that share some `patches`. Its last has `lead` steps more."""

    gangs: int = 0
    members: int = 1
    patches: int = 0
    lead: int = 0


def step_time(bits: tuple[int, int], tile: int) -> float:
    return _STEP[bits][TILE_TOKENS.index(tile)]


@functools.lru_cache(2)  # a plan follows the estimates
def choose(sizes: Sizes, kind: Kind, sm_count: int) -> Choice:
    m, n, k, l = sizes
    others = (ceil_div(n, PAIR * TILE_WEIGHTS), ceil_div(k, STEP_K), l, kind, sm_count // PAIR)
    return min([_best_sharing(tile, ceil_div(m, tile), *others) for tile in TILE_TOKENS])


@functools.lru_cache(1024)  # many M have the same count of tiles
def _best_sharing(tile: int, count: int, pairs: int, steps: int, l: int, kind: Kind, clusters: int) -> Choice:
    grid, step = Grid(count, pairs, steps, count * pairs * l), step_time(kind[:2], tile)
    options = sharings(grid, clusters, lead=round(tile * _LEAVE / step))
    time, best = min([(_time(grid, each, tile, step, kind, clusters), each) for each in options])
    return Choice(time, tile, share_out(grid, best, clusters))


def sharings(grid: Grid, clusters: int, lead: int) -> Iterator[Sharing]:
    """Ways to deal with a last wave that would leave clusters idle."""
    yield Sharing()
    if rest := grid.patches % clusters:
        if (members := min(clusters // rest, grid.steps - lead)) > 1:
            yield Sharing(rest, members, 1, lead)
        if clusters % rest and rest * grid.steps >= clusters:
            yield Sharing(1, clusters, rest)


def _time(grid: Grid, sharing: Sharing, tile: int, step: float, kind: Kind, clusters: int) -> float:
    gangs, members, patches, lead = sharing
    store = tile * (_STORE[kind[2]] + _AMAX * kind[3])
    time = _START + ceil_div(grid.patches - gangs * patches, clusters) * (grid.steps * step + store)
    if not gangs:
        return time
    share = (grid.steps - lead) / members if patches == 1 else ceil_div(patches * grid.steps, members)
    partials = members - 1 if patches == 1 else ceil_div(members, patches)
    return time + _SHARING + share * step + tile * (_LEAVE + partials * _COLLECT) + store


def share_out(grid: Grid, sharing: Sharing, clusters: int) -> Shares:
    gangs, members, patches, lead = sharing
    whole, sharers, span = grid.patches - gangs * patches, gangs * members, patches * grid.steps
    used = max(min(whole, clusters), sharers)
    return Shares(used, *grid[:3], whole, sharers, members, span, *divmod(span - lead, members), _BAND_TILES)
