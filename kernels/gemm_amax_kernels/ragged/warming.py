"""Bring a CTA's first weights into L2 while the kernels before it are ending, and memory would be idle.

There is no table yet, so this is a guess: it takes each group with rows for one tile. The ends may even be
still unwritten. Whatever they hold, a wrong guess only costs time.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.common import memory, ptx, scheduler, tma
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.ragged import schedule
from gemm_amax_kernels.ragged.config import RaggedConfig, Work
from gemm_amax_kernels.ragged.table import of_earlier_lanes
from gemm_amax_kernels.streaming import scaled_weights
from gemm_amax_kernels.streaming.layout import Place

WARM_STEPS = 4
_RUN = 4  # of groups, for each lane


@cute.jit
def warm_first_tile(config: Constexpr[RaggedConfig], maps: tuple, sizes: Sizes, work: Work) -> None:
    """One warp calls this."""
    entry, across = scheduler.divide(cute.arch.block_idx()[0] // config.cluster, work.patches)
    expert = _nth_with_rows(work.ends, sizes.l, entry)
    tile, lane = schedule.tile_of(config, (expert, Int32(0), Int32(0)), across, sizes), cute.arch.lane_idx()
    if lane < cutlass.min(tile.steps, WARM_STEPS):
        place = Place(Int32(0), tile.weight_row, Int32(0), Int32(0), tile.steps)
        boxes = scaled_weights.boxes(config.weights, place, schedule.step_at(tile, lane, work))
        for index in cutlass.range_constexpr(len(maps)):
            tma.warm(maps[index], boxes[index])


def _nth_with_rows(ends: Int64, experts: Int32, nth: Int32) -> Int32:
    """Among the first 128 experts. `experts` if there is none."""
    first, seen = _RUN * cute.arch.lane_idx(), []
    for expert in (first + later for later in range(-1, _RUN)):
        exists = (expert >= 0) & (expert < experts) & (ends != 0)
        seen.append(Int32(memory.load("relaxed.gpu.global", ends + Int64(expert) * 4, 4, when=exists)[0]))
    have_rows = [Int32(end > start) for start, end in zip(seen, seen[1:], strict=False)]
    count, found = of_earlier_lanes(sum(have_rows), lambda a, b: a + b), experts
    for later, has_rows in enumerate(have_rows):
        found, count = (
            cutlass.select_((count == nth) & (has_rows != 0), first + later, found),
            count + has_rows,
        )
    return ptx.fetch([Int32], "redux.sync.min.s32 $0, $1, 0xffffffff;", found)[0]
