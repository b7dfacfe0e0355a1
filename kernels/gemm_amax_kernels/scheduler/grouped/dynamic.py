"""A CTA's producer claims the table's next free tile, since tiles differ in width and CTAs drift apart."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import TILE_K, TILE_WEIGHTS, NarrowConfig
from gemm_amax_kernels.config.schedulers import GroupedWork, Groups
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.scheduler.grouped import notes, own_table
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.grouped.notes import Config
from gemm_amax_kernels.scheduler.static import divide
from gemm_amax_kernels.scheduler.work_tile import WorkTile


class Tiles(NamedTuple):
    table: tables.Table
    claims: Int64  # the address of their count. With none, the CTAs take fixed turns.


def launch_shape(config: Config, sizes: Sizes, work: GroupedWork) -> dict[str, object]:
    return {"grid": (work.ctas, 1, 1), "preferred_smem_carveout": 100}


def init(config: Config) -> None:
    notes.init(config)


def wait_and_let_start() -> None:
    """In this order, so that whatever follows a product finds all ended that came before the product."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def start(config: Config, sizes: Sizes, work: GroupedWork) -> Tiles:
    if isinstance(config, NarrowConfig) and config.has_own_table:
        return _start_with_own_table(config, sizes, work)
    cute.arch.sync_threads()
    wait_and_let_start()
    return Tiles(work.table, tables.claims(work.table))


@cute.jit
def _start_with_own_table(config: Constexpr[NarrowConfig], sizes: Sizes, work: GroupedWork) -> Tiles:
    """All roles but the producer must then `wait_and_let_start`.

    In a layer's second product, only A can still be on its way when a CTA starts. So the table is made, and
    the pipeline filled with weights, while the first product is ending.
    """
    table, scratch = memory.shared_base() + config.table_offset, memory.shared_base() + config.sums_offset
    if work.follows_a_product == 0:
        cute.arch.griddepcontrol_wait()
    own_table.fill(config.threads, work.table, table, scratch, Groups(sizes.l, sizes.m, config.tile_tokens))
    return Tiles(table, work.claims)


@cute.jit
def produce(
    config: Constexpr[Config],
    tiles: Tiles,
    load_tile: Constexpr[Callable],
    sources: tuple,
    sizes: Sizes,
    work: GroupedWork,
) -> None:
    k_tiles, index = Int32(0), Int32(0)
    number, count = cute.arch.block_idx()[0], tables.count(tiles.table) * work.across
    while number < count:
        tile = _find_tile(config, tiles.table, number, sizes, work)
        notes.send(config, index, tile)
        load_tile(config, sources, tile, k_tiles)
        k_tiles, index = k_tiles + tile.k_tiles, index + 1
        number = _next_number(number, tiles.claims, work)
    notes.send_the_end(config, index)


def end_producers() -> None:
    """No CTA waits for another."""


end = end_producers


@cute.jit
def _next_number(number: Int32, claims: Int64, work: GroupedWork) -> Int32:
    if claims != 0:
        cute.arch.griddepcontrol_wait()  # for the launch that clears it
        (number,) = ptx.fetch([Int32], "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", claims)
    return number + work.ctas


def _find_tile(
    config: NarrowConfig | WideConfig, table: tables.Table, number: Int32, sizes: Sizes, work: GroupedWork
) -> WorkTile:
    """The tiles of some tokens follow each other, so a wave of CTAs has few experts, which stay in L2."""
    entry, across = divide(number, work.across)
    expert, first_line, end_line = tables.find(table, entry)
    start = Int32(0) if config.weights.is_transposed else expert * sizes.n
    weight_row = (start & -TILE_WEIGHTS) + across * (config.weight_tiles * TILE_WEIGHTS)
    has_weights = (expert < sizes.l) & (weight_row - start < sizes.n)
    k_tiles = ptx.select(has_weights, ceil_div(sizes.k, TILE_K), Int32(0))
    return WorkTile.in_group(expert, first_line, end_line, weight_row, weight_row - start, k_tiles)
