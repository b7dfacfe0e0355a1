"""A CTA has one tile, and each of its warps one slice of K. The grid is (rows, tiles of weights, batches).

Among experts, a CTA finds its own. Rows that are sorted by expert share a tile, up to the next multiple of
its tokens. Or each choice of the router is a row, and needs no sorting. A CTA may then have warps for each of
a token's choices, and add up their products under the routing weights.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS, ceil_div
from gemm_amax_kernels.config.gemv import GemvConfig
from gemm_amax_kernels.config.schedulers import ChosenWork, Groups, SlicedKWork, SortedWork
from gemm_amax_kernels.scheduler import choices
from gemm_amax_kernels.scheduler.grouped import table
from gemm_amax_kernels.scheduler.static import divide
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Work = SlicedKWork | SortedWork | ChosenWork
_ENDS_AT_ONCE = 5  # to a lane, which is enough for 128 experts and the rows past them
_LENGTH_BITS = 5


class Slice(NamedTuple):
    """A warp's part of the `tile`, whose `column` counts in the order of `column_of`. It ends with `k`."""

    tile: WorkTile
    a_row: Int32  # the first
    k: Int32  # or 0 if there is no such expert
    share: Float32  # its factor in the sum


def column_of(place: Int32) -> Int32:
    """Tiles take the columns in the order 0 to 7, 32 to 39, 64 to 71, 96 to 103, 8 to 15, and so on.

    That is how an atom holds their scales, so that a tile reads whole sectors of it.
    """
    return (place & ~0x78) | (place & 0x18) << 2 | (place & 0x60) >> 2


def count_addends(work: Work) -> Int32 | int:
    return work.addends if isinstance(work, ChosenWork) else 1


def grid(config: GemvConfig, sizes: Sizes, work: Work) -> tuple:
    """Tiles with the same weights run together, so those come from memory once."""
    across = ceil_div(sizes.n, ATOM_ROWS) * (ATOM_ROWS // config.tile_weights)
    if isinstance(work, SlicedKWork):
        return ceil_div(sizes.m, config.tile_tokens), across, sizes.l
    return sizes.m // count_addends(work), across, 1


def find_slice(config: GemvConfig, sizes: Sizes, work: Work) -> Slice:
    row, across, batch = cute.arch.block_idx()
    place, share = across * config.tile_weights, Float32(1)
    k_begin = cute.arch.make_warp_uniform(cute.arch.thread_idx()[1])
    if isinstance(work, SlicedKWork):
        m = row * config.tile_tokens
        tile = WorkTile.of(batch, m, sizes.m, Int32(0), k_begin, Int32(0))
        return Slice(tile._replace(column=place), m, sizes.k, share)
    _await_routing(work.follows_a_product)
    if isinstance(work, SortedWork):
        (expert, rows), a_row = _find_group(config, work.ends, Groups(sizes.l, sizes.m, 0), row), row
    else:
        choice, rows = row * work.addends + cute.arch.thread_idx()[2], Int32(1)
        expert = choices.expert_of(work.indices, work.index_bytes, sizes.l, choice)
        expert, a_row = ptx.select(expert < 0, sizes.l, expert), divide(choice, work.choices_to_a_row)[0]
        is_weighted = (work.weights != 0) & (expert < sizes.l)
        given = choices.weight_of(work.weights, work.weight_type, Int64(choice), is_weighted)
        share = ptx.select(work.weights != 0, given, share)
    has_weights = (expert < sizes.l) & (rows > 0)
    first_weight = cutlass.min(expert, sizes.l - 1) * sizes.n
    tile = WorkTile.in_group(expert, row, row + rows, first_weight, place, Int32(0))
    return Slice(tile._replace(k_begin=k_begin), a_row, ptx.select(has_weights, sizes.k, Int32(0)), share)


@cute.jit
def _await_routing(follows_a_product: Int32) -> None:
    """In a layer's second product, only A can still be on its way when a CTA starts."""
    if follows_a_product == 0:
        cute.arch.griddepcontrol_wait()


@cute.jit
def _find_group(config: Constexpr[GemvConfig], ends: Int64, groups: Groups, row: Int32) -> tuple:
    """The row's expert, and the rows of the tile that it starts, if any.

    That expert is the first to end past the row. So a minimum finds it, with its length in the low bits.
    """
    own, before = Int32(2**31 - 1), Int32(2**31 - 1)
    for first in cutlass.range(0, groups.experts + 1, 32 * _ENDS_AT_ONCE, unroll=1):
        for later in cutlass.range_constexpr(_ENDS_AT_ONCE):
            expert = first + 32 * later + cute.arch.lane_idx()
            # Past L1, which may hold an earlier layer's ends until the CTA has waited.
            length = table.end_of(ends, groups, expert, Int32(0), "global.cg") - row
            key = (expert << _LENGTH_BITS) + cutlass.max(cutlass.min(length, config.tile_tokens), 0)
            own = ptx.select(length > 0, cutlass.min(own, key), own)
            before = ptx.select(length >= 0, cutlass.min(before, key), before)
    own, before = _least(own), _least(before)
    expert, taken = own >> _LENGTH_BITS, row & (config.tile_tokens - 1)
    rows = cutlass.min(own & (2**_LENGTH_BITS - 1), config.tile_tokens - taken)
    return expert, ptx.select((taken == 0) | (before >> _LENGTH_BITS != expert), rows, Int32(0))


def _least(value: Int32) -> Int32:
    return ptx.fetch([Int32], "redux.sync.min.s32 $0, $1, 0xffffffff;", value)[0]
