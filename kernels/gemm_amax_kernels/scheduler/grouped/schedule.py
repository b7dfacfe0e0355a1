"""The tiles of C that a CTA computes, one after another."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from gemm_amax_kernels.arch import ptx
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.grouped import NarrowConfig, Work
from gemm_amax_kernels.config.narrow import STEP_K, TILE_WEIGHTS
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table as tables


class Tile(NamedTuple):
    """With no expert behind it, it has no steps, and is filled with zeros."""

    expert: Int32
    first_line: Int32
    end_line: Int32  # of the group
    weight_row: Int32
    first_column: Int32  # which is negative if the tile starts in an earlier expert
    steps: Int32


def wait_and_let_start() -> None:
    """In this order, so that whatever follows a product finds all ended that came before the product."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def count_tiles(table: tables.Table, work: Work) -> Int32:
    return tables.count(table) * work.across


@cute.jit
def next_number(number: Int32, claims: Int64, work: Work) -> Int32:
    """Of the CTA's next tile. CTAs drift apart, so if a word counts `claims`, it is the first free one."""
    if claims != 0:
        cute.arch.griddepcontrol_wait()  # for the launch that clears it
        (number,) = ptx.fetch([Int32], "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", claims)
    return number + work.ctas


def find_tile(table: tables.Table, number: Int32, sizes: Sizes, work: Work) -> Tile:
    """The tiles of some tokens follow each other, so a wave of CTAs has few experts, which stay in L2."""
    entry, across = scheduler.divide(number, work.across)
    expert, first_line, end_line = tables.find(table, entry)
    start = expert * sizes.n
    weight_row = (start & -TILE_WEIGHTS) + across * TILE_WEIGHTS
    has_weights = (expert < sizes.l) & (weight_row - start < sizes.n)
    steps = ptx.select(has_weights, ceil_div(sizes.k, STEP_K), Int32(0))
    return Tile(expert, first_line, end_line, weight_row, weight_row - start, steps)


def has_whole_fetches(config: NarrowConfig, work: Work) -> Boolean:
    """If not, some of L2's fetches hold the end of one row of weights and the start of the next."""
    return work.weight_strides.line & (config.fetch_bytes - 1) == 0


def step_at(config: NarrowConfig, tile: Tile, nth: Int32, work: Work) -> Int32:
    """The order along K, which only the loader knows.

    A fetch that two rows share would be evicted between the first step and the last. So then the steps come
    from both ends in turn.
    """
    from_both_ends = ptx.select(nth & 1 == 0, nth >> 1, tile.steps - 1 - (nth >> 1))
    return ptx.select(has_whole_fetches(config, work), nth, from_both_ends)


def as_one_matrix(sizes: Sizes) -> Sizes:
    """A kernel's `sizes` have all rows of A, one expert's N, and E as L."""
    return Sizes(sizes.m, sizes.l * sizes.n, sizes.k, Int32(1))
