"""`table`, made by a whole CTA in its shared memory. A thread has one group, so less is done in a row."""

import operator

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.config.schedulers import Groups
from gemm_amax_kernels.scheduler.grouped import table as tables

_JOINS = {"max": cutlass.max, "add": operator.add}
_TOTALS_BYTES = 4 * 32  # a word for each warp


@cute.jit
def fill(threads: Constexpr[int], ends: Int64, table: Int32, scratch: Int32, groups: Groups) -> None:
    """It ends in a barrier, after which the table is whole and `scratch` is free."""
    thread, highest, count = cute.arch.thread_idx()[0], Int32(0), Int32(0)
    for first in cutlass.range(0, groups.experts + 1, threads, unroll=1):
        # Past L1, which may hold an earlier layer's ends until the CTA has waited.
        own = tables.end_of(ends, groups, first + thread, Int32(0), "global.cg")
        start, highest = scan("max", own, highest, scratch, threads)
        end = cutlass.max(own, start)
        tiles = Int32(Uint32(end - start + groups.tile_lines - 1) // groups.tile_lines)
        index, count = scan("add", tiles, count, scratch + _TOTALS_BYTES, threads)
        tables.list_group(table, index, first + thread, start, end, Int32(groups.tile_lines))
    memory.store("shared", table, [Uint32(count)], 4, when=thread == 0)
    cute.arch.sync_threads()


def scan(name: str, value: Int32, first: Int32, totals: Int32, threads: int) -> list[Int32]:
    """`first` joined with the values of the earlier threads, and with those of all."""
    join, lane, warp = _JOINS[name], cute.arch.lane_idx(), cute.arch.thread_idx()[0] >> 5
    in_warp = tables.of_earlier_lanes(value, join)
    memory.store("shared", totals + 4 * warp, [Uint32(join(in_warp, value))], 4, when=lane == 31)
    cute.arch.sync_threads()
    total = Int32(memory.load("shared", totals + 4 * lane, 4, when=lane < threads // 32)[0])
    earlier, everyone = (
        join(first, *ptx.fetch([Int32], f"redux.sync.{name}.s32 $0, $1, 0xffffffff;", each))
        for each in (ptx.select(lane < warp, total, Int32(0)), total)
    )
    return [join(earlier, in_warp), everyone]
