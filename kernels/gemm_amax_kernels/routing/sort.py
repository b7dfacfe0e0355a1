"""A stable counting sort in one launch, with no atomics and nothing to clear.

CTA e reads all choices twice. First it counts those of earlier experts, which is where its group starts, and
its own in each warp's run. Then it numbers its own. The choices are few, and stay in L2.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.routing.config import FEW_CHOICES, Choices, RoutingConfig
from gemm_amax_kernels.scheduler.choices import ABSENT, expert_of

MOST_WARPS = 32  # so that each has a lane
BATCH = FEW_CHOICES  # whose loads a warp has in flight
COUNTS_BYTES = 8  # a warp's two


@cute.jit
def launch(
    config: Constexpr[RoutingConfig],
    index: cute.Pointer,
    ends: cute.Pointer,
    positions: cute.Pointer,
    choices: Choices,
    stream: CUstream,
) -> None:
    warps = cutlass.min(ceil_div(choices.total, BATCH), MOST_WARPS)
    run = ceil_div(choices.total, warps * BATCH) * BATCH
    kernel(index.toint(), ends.toint(), positions.toint(), choices, warps, run).launch(
        grid=(choices.experts, 1, 1),
        block=(32 * warps, 1, 1),
        max_number_threads=(32 * MOST_WARPS, 1, 1),
        smem=MOST_WARPS * COUNTS_BYTES,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(index: Int64, ends: Int64, positions: Int64, choices: Choices, warps: Int32, run: Int32) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    expert, warp = cute.arch.block_idx()[0], cute.arch.thread_idx()[0] >> 5
    start, earlier, own = warp * run, Int32(0), Int32(0)
    for first in cutlass.range(start, start + run, BATCH, unroll=1):
        earlier, own = tally(read(index, choices, first), earlier, own)
    position, end = join_warps(earlier, own, warp, warps)
    memory.store("global", ends + Int64(expert) * 4, [Uint32(end)], 4, when=cute.arch.thread_idx()[0] == 0)
    for first in cutlass.range(start, start + run, BATCH, unroll=1):
        position = number(positions, read(index, choices, first), first, choices.total, position)


def read(index: Int64, choices: Choices, first: Int32) -> list[Int32]:
    """The lane's part of a batch. Past the last choice, and for an index outside [0, E), it is `ABSENT`."""
    return [
        expert_of(index, choices.index_bytes, choices.experts, choice, choice < choices.total)
        for choice in of_lane(first)
    ]


def of_lane(first: Int32) -> list[Int32]:
    return [first + later + cute.arch.lane_idx() for later in range(0, BATCH, 32)]


def tally(batch: list[Int32], earlier: Int32, own: Int32) -> tuple[Int32, Int32]:
    expert = cute.arch.block_idx()[0]
    for chosen in batch:
        earlier += Int32((chosen != ABSENT) & (chosen < expert))
        own += Int32(chosen == expert)
    return earlier, own


def total(value: Int32) -> Int32:
    return ptx.fetch([Int32], "redux.sync.add.s32 $0, $1, 0xffffffff;", Int32(value))[0]


def join_warps(earlier: Int32, own: Int32, warp: Int32, warps: Int32) -> tuple[Int32, Int32]:
    """The position of the warp's first own choice, and the end of the group."""
    lane, counts = cute.arch.lane_idx(), [Uint32(total(each)) for each in (earlier, own)]
    memory.store("shared", memory.shared_base() + warp * COUNTS_BYTES, counts, COUNTS_BYTES, when=lane == 0)
    cute.arch.sync_threads()
    earlier, own = memory.load(
        "shared", memory.shared_base() + lane * COUNTS_BYTES, COUNTS_BYTES, when=lane < warps
    )
    return total(earlier + ptx.select(lane < warp, own, Uint32(0))), total(earlier + own)


def number(positions: Int64, batch: list[Int32], first: Int32, count: Int32, position: Int32) -> Int32:
    """Returns the next free position. The first CTA also marks the absent choices."""
    expert, lower_lanes = cute.arch.block_idx()[0], (Uint32(1) << Uint32(cute.arch.lane_idx())) - 1
    for choice, chosen in zip(of_lane(first), batch, strict=True):
        is_own = chosen == expert
        owners = Uint32(cute.arch.vote_ballot_sync(is_own))
        word = ptx.select(is_own, position + Int32(cute.arch.popc(owners & lower_lanes)), Int32(ABSENT))
        is_absent = (chosen == ABSENT) & (choice < count) & (expert == 0)
        memory.store("global", positions + Int64(choice) * 4, [Uint32(word)], 4, when=is_own | is_absent)
        position += Int32(cute.arch.popc(owners))
    return position
