"""The life of a CTA in any tcgen05 kernel. Its first four warps are left to the kernel's own epilogue."""

from typing import Any

import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gemm_amax_kernels.arch import barriers, memory, tcgen05, tma
from gemm_amax_kernels.config.arguments import Schedule
from gemm_amax_kernels.config.tcgen05 import EPILOGUE_WARPS, WARP_ROWS, Tcgen05Config
from gemm_amax_kernels.mainloop.tcgen05 import load, multiply, shared
from gemm_amax_kernels.mainloop.tcgen05.load import Maps
from gemm_amax_kernels.scheduler.work_tile import PersistentScheduler

ISSUER_WARP, PRODUCER_WARP = EPILOGUE_WARPS, EPILOGUE_WARPS + 1


def launch_options(config: Tcgen05Config) -> dict[str, Any]:
    """All but the grid, the cluster and the stream."""
    block = (32 * (PRODUCER_WARP + 1), 1, 1)
    return {"block": block, "smem": config.shared_bytes, "min_blocks_per_mp": 1, "use_pdl": True}


@cute.jit
def set_up(config: Constexpr[Tcgen05Config], maps: Maps, schedule: Schedule, warp: Int32) -> Int32:
    """Make the barriers, and return the address of tensor memory. This overlaps the kernel before."""
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(maps.a, maps.b, maps.a_scales, maps.b_scales)
        shared.operand_pipeline(config).init(1, multiply.count_readers(config, schedule))
        shared.accumulator_pipeline(config).init(1, EPILOGUE_WARPS * config.ctas_per_mma)
        cute.arch.mbarrier_init_fence()
    # That fence is all the release that the barriers need. This also shows that the other CTA of a pair
    # is running, which a joint allocation needs.
    barriers.meet_cluster()
    if warp == ISSUER_WARP:
        tcgen05.allocate(shared.tensor_memory_slot(config), config.ctas_per_mma)
    tcgen05.fence_before_sync()
    cute.arch.sync_threads()
    tcgen05.fence_after_sync()
    # No sooner, or the next kernel might take the tensor memory and then wait for this one.
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    return Int32(memory.load("shared", shared.tensor_memory_slot(config), 4)[0])


@cute.jit
def fill_accumulators(
    config: Constexpr[Tcgen05Config],
    tmem: Int32,
    maps: Maps,
    instruction: Int32,
    scheduler: PersistentScheduler,
    warp: Int32,
) -> None:
    """For the other two warps."""
    if warp == PRODUCER_WARP:
        with cute.arch.elect_one():
            load.load_tiles(config, maps, scheduler)
    elif cute.arch.block_idx_in_cluster() % config.ctas_per_mma == 0:
        with cute.arch.elect_one():
            multiply.multiply_tiles(config, tmem, instruction, scheduler)


def await_accumulator(config: Tcgen05Config, tmem: Int32, warp: Int32, tile_state: Int32) -> Int32:
    """Returns the address of this warp's part of it."""
    shared.accumulator_pipeline(config).wait_full(tile_state)
    tcgen05.fence_after_sync()
    return tmem + warp * WARP_ROWS * tcgen05.LANE + (tile_state & 1) * config.tensor_memory.second_accumulator


def reading_order(config: Tcgen05Config, tile_state: Int32, columns: Int32 | int) -> Int32:
    """XOR a column with this. The shared columns go first, so the first accumulator is read backwards."""
    return (~tile_state & 1) * (config.tile_n - columns) if config.tensor_memory.overlap else Int32(0)


def release_accumulator(config: Tcgen05Config, tile_state: Int32) -> None:
    """Each warp tells the issuer, which in a pair may be in the other CTA."""
    tcgen05.fence_before_sync()
    cute.arch.sync_warp()
    leader = cute.arch.block_idx_in_cluster() & -config.ctas_per_mma
    empty = shared.accumulator_pipeline(config).empty(tile_state)
    barriers.arrive_in_cta(empty, leader, when=cute.arch.lane_idx() == 0)


@cute.jit
def tear_down(config: Constexpr[Tcgen05Config], tmem: Int32, warp: Int32) -> None:
    """Tensor memory is freed, and shared memory given up, only when no CTA of the cluster needs them."""
    cute.arch.sync_warp()
    tcgen05.fence_before_sync()
    barriers.sync_cluster()
    if warp == ISSUER_WARP:
        tcgen05.fence_after_sync()
        tcgen05.free(tmem, config.ctas_per_mma)
