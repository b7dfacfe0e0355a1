"""Persistent clusters take whole tiles, and cut those of the last wave along K. `partials` adds those up.

Finding a tile takes a chain of divisions. Where the wide kernel's consumer warps have no registers to keep
one in, the producer, which finds it anyway, leaves them a note in shared memory.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import barriers, memory, ptx
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.schedulers import Shares, StaticStreamKWork, StreamKWork
from gemm_amax_kernels.config.wide import NOTE_BYTES, NOTES, PAIR, TILE_WEIGHTS, WideConfig
from gemm_amax_kernels.scheduler.static import StaticScheduler, divide, find_cluster_coord, place_in_bands
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, TileShape, WorkTile


def launch_shape(config: WideConfig, sizes: Sizes, work: StreamKWork) -> dict[str, object]:
    return {"grid": (work.shares.clusters * PAIR, 1, 1), "cluster": (PAIR, 1, 1)}


def init(config: WideConfig) -> None:
    """It has no barriers: a note may be read once its tile's first stage is full."""


def start(config: WideConfig, sizes: Sizes, work: StreamKWork) -> tuple:
    """Each role waits for the kernel before by itself, as late as it can."""
    barriers.sync_shared_memory()
    cute.arch.griddepcontrol_launch_dependents()
    return ()


@cute.jit
def produce(
    config: Constexpr[WideConfig],
    tiles: tuple,
    load_tile: Constexpr[Callable],
    sources: tuple,
    sizes: Sizes,
    work: StreamKWork,
) -> None:
    """Its `load_tile` counts in stages, and returns the new count."""
    state, shares = Int32(0), work.shares
    for index in cutlass.range(count_tiles(shares), unroll=1):
        own = afresh(shares, state) if cutlass.const_expr(config.is_short_of_registers) else shares
        tile = _find_tile(own, sizes, config.tile_tokens, index)
        if cutlass.const_expr(config.is_short_of_registers):
            words = list(map(Uint32, (tile.m, tile.n, tile.k_begin, tile.k_end)))
            memory.store("shared", _note(config, index), words, NOTE_BYTES)
        state = load_tile(config, sources, tile, state)


def end_producers() -> None:
    cute.arch.sync_warp()


def end() -> None:
    """A CTA's barriers must exist for as long as its neighbour may arrive on them."""
    barriers.meet_cluster()


def await_tile(
    config: WideConfig, index: Int32, pipeline: Pipeline, state: Int32, sizes: Sizes, work: StreamKWork
) -> WorkTile:
    """For the consumer warps. The tile's first stage has that `state` of the `pipeline`."""
    if not config.is_short_of_registers:
        return _find_tile(work.shares, sizes, config.tile_tokens, index)
    pipeline.wait_full(state)
    return _read_note(config, index, sizes)


def recall_tile(config: WideConfig, index: Int32, tile: WorkTile, sizes: Sizes) -> WorkTile:
    """After the main loop."""
    return _read_note(config, index, sizes) if config.is_short_of_registers else tile


def _note(config: WideConfig, index: Int32) -> Int32:
    return memory.shared_base() + config.messages_offset + (index & (NOTES - 1)) * NOTE_BYTES


def _read_note(config: WideConfig, index: Int32, sizes: Sizes) -> WorkTile:
    words = memory.load("shared", _note(config, index), NOTE_BYTES)
    m, n, k_begin, k_end = (cute.arch.make_warp_uniform(Int32(word)) for word in words)
    return WorkTile.of(Int32(0), m, sizes.m, n, k_begin, k_end - k_begin)


def afresh(shares: Shares, state: Int32) -> Shares:
    """Plus a zero that seems to vary. What follows from them is then not kept in registers round a loop."""
    return Shares(*(each + (state >> 31) for each in shares))


def own_cluster() -> Int32:
    return cute.arch.cluster_idx()[0]


def start_of_share(shares: Shares, cluster: Int32) -> Int32:
    """Among the k-tiles that are shared. Past the last sharer, it is their end."""
    members, member = divide(cutlass.min(cluster, shares.sharers), shares.members)
    return members * shares.span + member * shares.share + cutlass.min(member, shares.longer)


def _count_whole(shares: Shares) -> Int32:
    return divide(shares.whole + shares.clusters - 1 - own_cluster(), shares.clusters)[0]


def _own_share(shares: Shares) -> tuple[Int32, Int32, Int32]:
    """Its first k-tile, its end, and how many of the shared cluster tiles start before that end."""
    start, end = (start_of_share(shares, own_cluster() + later) for later in (0, 1))
    return start, end, divide(end + shares.k_tiles - 1, shares.k_tiles)[0]


def count_tiles(shares: Shares) -> Int32:
    start, _, cluster_tiles = _own_share(shares)
    return _count_whole(shares) + cluster_tiles - divide(start, shares.k_tiles)[0]


def _find_share(shares: Shares, index: Int32) -> tuple[Int32, Int32, Int32]:
    """The cluster's `index`-th cluster tile, the first k-tile that it has of that, and how many it has.

    A share is taken from its end backwards, so the tile that another cluster waits for comes first.
    """
    start, end, cluster_tiles = _own_share(shares)
    back = index - _count_whole(shares)
    shared = cluster_tiles - 1 - back
    cluster_tile = ptx.select(back < 0, own_cluster() + index * shares.clusters, shares.whole + shared)
    first_k_tile = cutlass.max(start - shared * shares.k_tiles, 0)
    end_k_tile = cutlass.min(end - shared * shares.k_tiles, shares.k_tiles)
    k_begin = ptx.select(back < 0, Int32(0), first_k_tile)
    return cluster_tile, k_begin, ptx.select(back < 0, shares.k_tiles, end_k_tile) - k_begin


def _find_tile(shares: Shares, sizes: Sizes, tile_tokens: int, index: Int32) -> WorkTile:
    """A band of token tiles meets all the weights before the next starts, and stays in L2 meanwhile."""
    cluster_tile, k_begin, k_tiles = _find_share(shares, index)
    batch, cluster_tile = divide(cluster_tile, shares.down * shares.across)
    token_tile, weight_pair = place_in_bands(cluster_tile, shares.down, shares.across, shares.band)
    m, n = token_tile * tile_tokens, (weight_pair * PAIR + cute.arch.block_idx_in_cluster()) * TILE_WEIGHTS
    return WorkTile.of(batch, m, sizes.m, n, k_begin, k_tiles)


class SharingScheduler(NamedTuple):
    """For the scaled kernel, in the static scheduler's order. `cluster_tiles` counts the cluster's own."""

    work: StaticStreamKWork
    sizes: Sizes

    @property
    def schedule(self) -> Schedule:
        return self.work.schedule

    def cluster_coord(self) -> ClusterCoord:
        return find_cluster_coord(self.schedule)

    def cluster_tiles(self) -> tuple[Int32, Int32, Int32]:
        return Int32(0), count_tiles(self.work.shares), Int32(1)

    def tile(self, config: TileShape, cluster_coord: ClusterCoord, cluster_tile: Int32) -> WorkTile:
        among_all, k_begin, k_tiles = _find_share(self.work.shares, cluster_tile)
        whole = StaticScheduler(self.schedule, self.sizes).tile(config, cluster_coord, among_all)
        return whole._replace(k_begin=k_begin, k_tiles=k_tiles)
