"""The pieces of the product that a CTA computes, one after another."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.wide import PAIR, TILE_WEIGHTS, Shares
from gemm_amax_kernels.scheduler.static import divide, place_in_bands


class Piece(NamedTuple):
    """Some steps of one tile. Its tokens end at `token_end`, or with the tile."""

    token_row: Int32
    token_end: Int32
    token_batch: Int32
    weight_row: Int32
    weight_batch: Int32
    first_step: Int32
    end_step: Int32


def afresh(shares: Shares, turn: Int32) -> Shares:
    """Plus a zero that seems to vary. What follows from them is then not kept in registers round a loop."""
    return Shares(*(each + (turn >> 31) for each in shares))


def own_cluster() -> Int32:
    return cute.arch.cluster_idx()[0]


def start_of_share(shares: Shares, cluster: Int32) -> Int32:
    """Among the steps that are shared. Past the last sharer, it is their end."""
    gang, member = divide(cutlass.min(cluster, shares.sharers), shares.gang)
    return gang * shares.span + member * shares.share + cutlass.min(member, shares.longer)


def _count_whole(shares: Shares) -> Int32:
    return divide(shares.whole + shares.clusters - 1 - own_cluster(), shares.clusters)[0]


def _own_share(shares: Shares) -> tuple[Int32, Int32, Int32]:
    """Its first step, its end, and how many of the shared patches start before that end."""
    start, end = (start_of_share(shares, own_cluster() + later) for later in (0, 1))
    return start, end, divide(end + shares.steps - 1, shares.steps)[0]


def count_pieces(shares: Shares) -> Int32:
    start, _, patches = _own_share(shares)
    return _count_whole(shares) + patches - divide(start, shares.steps)[0]


def find_piece(shares: Shares, sizes: Sizes, tile_tokens: int, index: Int32) -> Piece:
    """A share is taken from its end backwards, so the piece that another cluster waits for comes first."""
    start, end, patches = _own_share(shares)
    back = index - _count_whole(shares)
    shared = patches - 1 - back
    patch = ptx.select(back < 0, own_cluster() + index * shares.clusters, shares.whole + shared)
    first_step = cutlass.max(start - shared * shares.steps, 0)
    end_step = cutlass.min(end - shared * shares.steps, shares.steps)
    batch, token_tile, weight_pair = _place(shares, patch)
    return Piece(
        token_tile * tile_tokens,
        sizes.m,
        batch,
        (weight_pair * PAIR + cute.arch.block_idx_in_cluster()) * TILE_WEIGHTS,
        batch,
        ptx.select(back < 0, Int32(0), first_step),
        ptx.select(back < 0, shares.steps, end_step),
    )


def _place(shares: Shares, patch: Int32) -> tuple[Int32, Int32, Int32]:
    """A band of token tiles meets all the weights before the next starts, and stays in L2 meanwhile."""
    batch, patch = divide(patch, shares.token_tiles * shares.weight_pairs)
    return batch, *place_in_bands(patch, shares.token_tiles, shares.weight_pairs, shares.band)
