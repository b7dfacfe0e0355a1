"""Adding up a tile whose k-tiles several clusters share.

The cluster with the last k-tile stores the tile. The others leave their sums in global memory, and it adds
them in a fixed order, so the bits are the same on every run. It waits only for clusters of lower numbers,
which started no later and do not wait before they write. Each warp deals with its own counterpart.

A flag is up if it holds `_READY`, and its reader takes it down again. So the workspace needs no clearing,
which would cost a launch: memory that held other data has those 64 bits only by a chance of 2^-64.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.formats import F32
from gemm_amax_kernels.config.schedulers import Shares, StreamKWork
from gemm_amax_kernels.config.wide import CONSUMER_WARPS, PAIR, WideConfig, warp_partial_bytes
from gemm_amax_kernels.scheduler import stream_k as schedule
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_READY = 0xFFA5C3D17FB96E2B  # two signalling NaNs in float32, which no arithmetic yields
_LOADS_IN_FLIGHT = 16


def _flag(config: WideConfig, partials: Int64, cluster: Int32) -> Int64:
    """The sums follow it."""
    cta = cluster * PAIR + cute.arch.block_idx_in_cluster()
    return partials + Int64(
        (cta * CONSUMER_WARPS + cute.arch.warp_idx()) * warp_partial_bytes(config.tile_tokens)
    )


def _chunk(flag: Int64, index: int) -> Int64:
    """Of accumulators `index` to `index + 3`."""
    return flag + Int64(cute.arch.lane_idx() * CHUNK_BYTES) + (LINE_BYTES + index // 4 * 32 * CHUNK_BYTES)


def _neighbour(config: WideConfig) -> int:
    """XORed into an accumulator's index, this gives its place in a chunk, and so its register's parity.

    Even and odd registers are in two banks. The FP8 loop adds a k-tile's sums to the accumulators, which is
    quicker if the two are in different banks. The other loop's accumulators are wgmma's, and must stay put.
    """
    return int(config.is_fast)


def leave(config: WideConfig, acc: cute.Tensor, partials: Int64) -> None:
    flag = _flag(config, partials, schedule.own_cluster())
    for index in range(0, cute.size(acc), 4):
        words = [acc[index + later ^ _neighbour(config)].bitcast(Uint32) for later in range(4)]
        memory.store("global.cg", _chunk(flag, index), words, CHUNK_BYTES)
    cute.arch.sync_warp()
    ptx.emit(f"st.release.gpu.global.b64 [$0], {_READY:#x};", flag, when=cute.arch.lane_idx() == 0)


@cute.jit
def reduce(
    config: Constexpr[WideConfig], acc: cute.Tensor, work: StreamKWork, tile: WorkTile, state: Int32
) -> None:
    """For the cluster that has a tile's last k-tile."""
    if cutlass.const_expr(not config.is_short_of_registers):
        _collect(config, acc, work.partials, work.shares, tile.k_begin)
    elif tile.k_begin > 0:
        _collect(config, acc, work.partials, schedule.afresh(work.shares, state), tile.k_begin)


@cute.jit
def _collect(
    config: Constexpr[WideConfig], acc: cute.Tensor, partials: Int64, shares: Shares, k_tiles_before: Int32
) -> None:
    cluster = schedule.own_cluster()
    tile_start = schedule.start_of_share(shares, cluster) - k_tiles_before
    while schedule.start_of_share(shares, cluster) > tile_start:
        cluster -= 1
        _add(config, acc, _flag(config, partials, cluster))


def _add(config: WideConfig, acc: cute.Tensor, flag: Int64) -> None:
    ptx.emit(
        f"""{{
        .reg .b64 seen;
        .reg .pred down;
        retry:
        ld.acquire.gpu.global.b64 seen, [$0];
        setp.ne.b64 down, seen, {_READY:#x};
        @down bra retry;
        }}""",
        flag,
    )
    cute.arch.sync_warp()
    ptx.emit("st.relaxed.gpu.global.b64 [$0], 0;", flag, when=cute.arch.lane_idx() == 0)
    for first in range(0, cute.size(acc), 4 * _LOADS_IN_FLIGHT):
        starts = range(first, min(first + 4 * _LOADS_IN_FLIGHT, cute.size(acc)), 4)
        words = [
            word for index in starts for word in memory.load("global.cg", _chunk(flag, index), CHUNK_BYTES)
        ]
        for index, value in enumerate(convert.widen(words, F32), first):
            acc[index ^ _neighbour(config)] += value
        if config.is_short_of_registers:
            ptx.keep_order(flag)
