"""C = A·Bᵀ and its amax on the FP8 tensor cores, for two operands in "fp8_block" as they are stored.

    scheduler ──notes──▶ producer ──full──▶ summaries ──▶ 2 consumer warpgroups ──▶ dense epilogue ──▶ C
                                  ◀────────empty────────  64 rows each    │           └─▶ collector ──▶ amax
                                                                          └─▶ partial sums, under stream-K

Each role beside the consumers is one warp. Finding a tile takes a chain of divisions, about 1 µs, and the
consumers have no registers to keep one in. So the scheduler starts on it while the others set up their
barriers, and then stays a few `notes` ahead.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import barriers, tma, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Finish, Matrix, Sizes
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.config.schedulers import StaticGroupedWork, StaticStreamKWork
from gemm_amax_kernels.epilogue import collector, dense_fused, staging
from gemm_amax_kernels.epilogue import dense as epilogue
from gemm_amax_kernels.gemm import roles
from gemm_amax_kernels.mainloop.dense.multiply import operand_pipeline
from gemm_amax_kernels.mainloop.scaled import load, multiply, summaries
from gemm_amax_kernels.mainloop.scaled.load import Maps
from gemm_amax_kernels.scheduler import partials, static
from gemm_amax_kernels.scheduler.grouped import notes, table
from gemm_amax_kernels.scheduler.grouped.static import GroupedScheduler
from gemm_amax_kernels.scheduler.partials import Partials
from gemm_amax_kernels.scheduler.stream_k import SharingScheduler
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Work = StaticStreamKWork | StaticGroupedWork
Scheduler = SharingScheduler | GroupedScheduler
_SCHEDULER, _PRODUCER, _SUMMARIES, _COLLECTOR = (ScaledConfig.consumer_warps + each for each in range(4))


@cute.jit
def launch(
    config: Constexpr[ScaledConfig],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    maps = load.describe(config, a, b, sizes, work.schedule)
    kernel(config, *maps, epilogue.describe(config, finish.target, sizes), finish, sizes, work).launch(
        **static.launch_shape(work.schedule),
        block=(32 * config.consumer_warps + 128, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[ScaledConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    a_scale_map: GridConstant[TensorMap],
    b_scale_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(a_map, b_map, a_scale_map, b_scale_map)
    if cute.arch.lane_idx() == 0:
        if warp == _SCHEDULER:
            notes.init(config)
        elif warp == _PRODUCER:
            operand_pipeline(config).init(1, config.consumer_warps * work.schedule.ctas)
        elif warp == _SUMMARIES:
            summaries.init(config)
        elif warp == _COLLECTOR:
            tma.prefetch(*maps, c_map)
        cute.arch.mbarrier_init_fence()
    barriers.arrive_for_shared_memory()
    if warp != _SCHEDULER:
        cute.arch.cluster_wait()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

    arguments = (_scheduler(work, sizes), maps, c_map, finish)
    roles.run(config, config.consumer_warps, consume, produce, warp, arguments)
    # A CTA's barriers must exist for as long as its neighbour may arrive on them.
    barriers.meet_cluster()


def _scheduler(work: Work, sizes: Sizes) -> Scheduler:
    if isinstance(work, StaticStreamKWork):
        return SharingScheduler(work, sizes)
    cute.arch.griddepcontrol_wait()
    return GroupedScheduler(work, sizes, table.count(work.table))


@cute.jit
def produce(
    config: Constexpr[ScaledConfig],
    warp: Int32,
    scheduler: Scheduler,
    maps: Maps,
    c_map: TensorMap | None,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_decrease(config.producer_registers)
    if warp == _SCHEDULER:
        _send_notes(config, scheduler)
        cute.arch.cluster_wait()  # It has needed no barriers but its own.
    elif warp == _PRODUCER:
        load.load_tiles(config, maps, scheduler.cluster_coord())
    elif warp == _SUMMARIES:
        summaries.write_all(config)
    else:
        collector.run(config, finish.target.amax, _flags_of_amax(scheduler))


@cute.jit
def _send_notes(config: Constexpr[ScaledConfig], scheduler: Scheduler) -> None:
    if cute.arch.lane_idx() == 0:
        cluster_coord, index = scheduler.cluster_coord(), Int32(0)
        first, end, stride = scheduler.cluster_tiles()
        for cluster_tile in cutlass.range(first, end, stride, unroll=1):
            notes.send(config, index, scheduler.tile(config, cluster_coord, cluster_tile))
            index += 1
        notes.send_the_end(config, index)
    cute.arch.sync_warp()


def _flags_of_amax(scheduler: Scheduler) -> Int64:
    """The launch that makes a table of groups clears it too."""
    return scheduler.work.cleared if isinstance(scheduler, SharingScheduler) else Int64(0)


@cute.jit
def consume(
    config: Constexpr[ScaledConfig],
    warp: Int32,
    scheduler: Scheduler,
    maps: Maps,
    c_map: TensorMap | None,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_increase(config.consumer_registers)
    acc, largest, state, index = wgmma.accumulators(config.tile_n), Float32(0), Int32(0), Int32(0)
    finish_tile = _store if cutlass.const_expr(config.is_grouped) else _leave_or_store
    while notes.has_tile(config, index):
        multiply.promote(config, acc, state, notes.read(config, index), warp, scheduler.schedule.ctas)
        tile = notes.take_uniform(config, index)
        largest = finish_tile(config, acc, scheduler, finish, c_map, tile, warp, largest)
        state, index = state + tile.k_tiles, index + 1
    collector.hand_over(config, largest, warp)
    staging.drain()


@cute.jit
def _leave_or_store(
    config: Constexpr[ScaledConfig],
    acc: cute.Tensor,
    scheduler: SharingScheduler,
    finish: Finish,
    c_map: TensorMap | None,
    tile: WorkTile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    shares, sums = scheduler.work.shares, Partials(scheduler.work.partials, scheduler.schedule.ctas)
    if tile.k_end < shares.k_tiles:
        partials.leave(config, acc, sums)
    else:
        partials.reduce(config, acc, sums, shares, tile, tile.k_tiles)
        largest = _store(config, acc, scheduler, finish, c_map, tile, warp, largest)
    return largest


@cute.jit
def _store(
    config: Constexpr[ScaledConfig],
    acc: cute.Tensor,
    scheduler: Scheduler,
    finish: Finish,
    c_map: TensorMap | None,
    tile: WorkTile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    """Returns `largest`, with what the thread has stored."""
    if (finish.terms.active != 0) & (tile.k_tiles > 0):
        terms = epilogue.terms_of(scheduler, finish.terms, tile)
        fetched = epilogue.fetch_factors(config, terms, None, scheduler.sizes, tile, warp)
        epilogue.apply_factors(config, acc, fetched)
    return dense_fused.store(config, acc, finish, c_map, scheduler.sizes, tile, warp, largest)
