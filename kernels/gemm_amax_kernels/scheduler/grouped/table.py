"""List the token tiles of ragged groups, so that a persistent kernel finds any of them with one load.

With tiles of 4 lines, the ends [5, 5, 7] and 8 rows:

    entry     0        1    2    3    4
    expert    (count   0    0    2    3, which stands for the rows past the last end
    first      = 4)    0    4    5    7
    end                5    5    7    8

One warp does it. Each lane takes a run of groups, and two scans tell it the row and the entry to start at.
"""

from collections.abc import Callable
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.config.passes import TableConfig
from gemm_amax_kernels.config.schedulers import ENTRY_BYTES, Groups
from gemm_amax_kernels.scheduler import static as scheduler

Table: TypeAlias = Int64 | Int32  # its address in global or in shared memory


def _space(table: Table) -> str:
    return "global" if isinstance(table, Int64) else "shared"


def count(table: Table) -> Int32:
    return Int32(memory.load(_space(table), table, 4)[0])


def find(table: Table, index: Int32) -> list[Int32]:
    """The expert, the tile's first line, and the end of its group."""
    return list(map(Int32, memory.load(_space(table), _entry(table, index), ENTRY_BYTES)[:3]))


def claims(table: Int64) -> Int64:
    """The word after the count starts as 0, for `schedule.next_number`."""
    return table + 4


def _entry(table: Table, index: Int32) -> Table:
    return table + type(table)(index + 1) * ENTRY_BYTES


@cute.jit
def launch(
    config: Constexpr[TableConfig],
    ends: cute.Pointer,
    table: cute.Pointer,
    amax_word: cute.Pointer,
    groups: Groups,
    stream: CUstream,
) -> None:
    """With null `ends`, the first expert has every row. It also clears any amax."""
    kernel(ends.toint(), table.toint(), amax_word.toint(), groups).launch(
        grid=(1, 1, 1), block=(32, 1, 1), preferred_smem_carveout=100, stream=stream, use_pdl=True
    )


@cute.kernel
def kernel(ends: Int64, table: Int64, amax_word: Int64, groups: Groups) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    fill(ends, table, amax_word, groups)


def warm(ends: Int64, groups: Groups) -> None:
    """Bring the first ends into L2."""
    expert = 8 * cute.arch.lane_idx()
    exists = (expert < groups.experts) & (ends != 0)
    memory.warm(ends + Int64(4 * expert), when=exists)


@cute.jit
def fill(ends: Int64, table: Int64, amax_word: Int64, groups: Groups) -> None:
    memory.store("global", amax_word, [Uint32(0)], 4, when=(cute.arch.lane_idx() == 0) & (amax_word != 0))
    run = (groups.experts >> 5) + 1
    first = cute.arch.lane_idx() * run
    stop = cutlass.min(first + run, groups.experts + 1)

    highest = Int32(0)
    for expert in cutlass.range(first, stop, unroll=4):
        highest = end_of(ends, groups, expert, highest)
    start = of_earlier_lanes(highest, cutlass.max)

    tiles, line = Int32(0), start
    for expert in cutlass.range(first, stop, unroll=4):
        end = end_of(ends, groups, expert, line)
        tiles, line = tiles + scheduler.divide(end - line + groups.tile_lines - 1, groups.tile_lines)[0], end
    index = of_earlier_lanes(tiles, lambda a, b: a + b)
    memory.store("global", table, [Uint32(index + tiles), Uint32(0)], 8, when=cute.arch.lane_idx() == 31)

    for expert in cutlass.range(first, stop, unroll=1):
        end = end_of(ends, groups, expert, start)
        index, start = list_group(table, index, expert, start, end, groups.tile_lines), end


@cute.jit
def list_group(
    table: Table, index: Int32, expert: Int32, start: Int32, end: Int32, tile_lines: Int32
) -> Int32:
    """From entry `index` on. Returns the next free one."""
    for line in cutlass.range(start, end, tile_lines, unroll=1):
        words = list(map(Uint32, (expert, line, end, 0)))
        memory.store(_space(table), _entry(table, index), words, ENTRY_BYTES)
        index += 1
    return index


def end_of(ends: Int64, groups: Groups, expert: Int32, start: Int32, space: str = "global") -> Int32:
    """Whatever `ends` holds, it lies between `start` and the last."""
    exists = (expert < groups.experts) & (ends != 0)
    (given,) = memory.load(space, ends + Int64(expert) * 4, 4, when=exists)
    rows = ptx.select(exists, cutlass.min(cutlass.max(Int32(given), 0), groups.rows), groups.rows)
    return cutlass.max(rows, start)


def of_earlier_lanes(value: Int32, join: Callable[[Int32, Int32], Int32]) -> Int32:
    """Their values joined, or 0 in the first lane. `join` must leave a value as it is beside 0."""

    def from_lower(own: Int32, distance: int) -> Int32:
        lane = cute.arch.lane_idx()
        return ptx.select(lane >= distance, cute.arch.shuffle_sync(own, (lane - distance) & 31), Int32(0))

    for distance in (1, 2, 4, 8, 16):
        value = join(value, from_lower(value, distance))
    return from_lower(value, 1)
