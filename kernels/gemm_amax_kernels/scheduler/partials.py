"""Adding up a tile whose k-tiles several clusters share.

The cluster with the last k-tile stores the tile. The others leave their sums in global memory, and it adds
them in a fixed order, so the bits are the same on every run. It waits only for clusters of lower numbers,
which do not wait before they write. Each warp deals with its own counterpart.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, flags, memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.formats import F32
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.config.schedulers import SHARING_WARPS, Shares, warp_partial_bytes
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.scheduler import stream_k as schedule
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Config = WideConfig | ScaledConfig
_LOADS_IN_FLIGHT = 16


class Partials(NamedTuple):
    """Where the sums are, and how many CTAs a cluster has."""

    address: Int64
    ctas: Int32 | int


def _flag(acc: cute.Tensor, partials: Partials, cluster: Int32) -> Int64:
    """The sums follow it."""
    cta = cluster * partials.ctas + cute.arch.block_idx_in_cluster()
    warp = cta * SHARING_WARPS + cute.arch.warp_idx()
    return partials.address + Int64(warp * warp_partial_bytes(2 * cute.size(acc)))


def _chunk(flag: Int64, index: int) -> Int64:
    """Of accumulators `index` to `index + 3`."""
    return flag + Int64(cute.arch.lane_idx() * CHUNK_BYTES) + (LINE_BYTES + index // 4 * 32 * CHUNK_BYTES)


def _neighbour(config: Config) -> int:
    """XORed into an accumulator's index, this gives its place in a chunk, and so its register's parity.

    Even and odd registers are in two banks. An FP8 loop adds a k-tile's sums to the accumulators, which is
    quicker if the two are in different banks. The other loops' accumulators are wgmma's, and must stay put.
    """
    return int(config.operand.bits == 8)


def leave(config: Config, acc: cute.Tensor, partials: Partials) -> None:
    flag = _flag(acc, partials, schedule.own_cluster())
    for index in range(0, cute.size(acc), 4):
        words = [acc[index + later ^ _neighbour(config)].bitcast(Uint32) for later in range(4)]
        memory.store("global.cg", _chunk(flag, index), words, CHUNK_BYTES)
    flags.put_up(flag)


@cute.jit
def reduce(
    config: Constexpr[Config],
    acc: cute.Tensor,
    partials: Partials,
    shares: Shares,
    tile: WorkTile,
    state: Int32,
) -> None:
    """For the cluster that has a tile's last k-tile."""
    if cutlass.const_expr(not config.is_short_of_registers):
        _collect(config, acc, partials, shares, tile.k_begin)
    elif tile.k_begin > 0:
        _collect(config, acc, partials, schedule.afresh(shares, state), tile.k_begin)


@cute.jit
def _collect(
    config: Constexpr[Config], acc: cute.Tensor, partials: Partials, shares: Shares, k_tiles_before: Int32
) -> None:
    cluster = schedule.own_cluster()
    tile_start = schedule.start_of_share(shares, cluster) - k_tiles_before
    while schedule.start_of_share(shares, cluster) > tile_start:
        cluster -= 1
        _add(config, acc, _flag(acc, partials, cluster))


def _add(config: Config, acc: cute.Tensor, flag: Int64) -> None:
    flags.take_down(flag)
    for first in range(0, cute.size(acc), 4 * _LOADS_IN_FLIGHT):
        starts = range(first, min(first + 4 * _LOADS_IN_FLIGHT, cute.size(acc)), 4)
        words = [
            word for index in starts for word in memory.load("global.cg", _chunk(flag, index), CHUNK_BYTES)
        ]
        for index, value in enumerate(convert.widen(words, F32), first):
            acc[index ^ _neighbour(config)] += value
        if config.is_short_of_registers:
            ptx.keep_order(flag)
