"""C = A·Bᵀ and its amax, for K-major operands of 16 bits, or of e4m3 with scales for rows or blocks.

    producer ──full──▶ pipeline of A and B tiles ──▶ 2 consumer warpgroups ──▶ epilogue ──▶ C, amax
    1 thread ◀─empty──                               64 rows each

The producer waits until the consumer warps of every CTA it writes to have left a stage. The consumer warps
wait until all of a stage's bytes have landed. While they store one tile, the producer fills the pipeline for
the next. For "fp8_block" one more warp stands between the two, and writes `summaries` of the scales.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32

from gemm_amax_kernels.arch import barriers, tma, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Finish, Matrix, Schedule, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.epilogue import amax, dense_fused, staging
from gemm_amax_kernels.epilogue import dense as epilogue
from gemm_amax_kernels.gemm import roles
from gemm_amax_kernels.mainloop.dense import load, multiply, scaled, summaries
from gemm_amax_kernels.mainloop.dense.load import Maps
from gemm_amax_kernels.scheduler import static
from gemm_amax_kernels.scheduler.grouped import notes
from gemm_amax_kernels.scheduler.grouped.static import (
    GroupedScheduler,
    Scheduler,
    Work,
    schedule_of,
    scheduler_of,
)
from gemm_amax_kernels.scheduler.work_tile import WorkTile


@cute.jit
def launch(
    config: Constexpr[DenseConfig],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    maps = load.describe(config, a, b, sizes, schedule_of(work))
    kernel(config, *maps, epilogue.describe(config, finish.target, sizes), b, finish, sizes, work).launch(
        **static.launch_shape(schedule_of(work)),
        block=(32 * config.consumer_warps + 128, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


def _ctas(schedule: Schedule) -> Int32:
    return schedule.cluster_m * schedule.cluster_n


@cute.kernel
def kernel(
    config: Constexpr[DenseConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    a_scale_map: GridConstant[TensorMap],
    b_scale_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(a_map, b_map, a_scale_map, b_scale_map)
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(*maps, c_map)
        multiply.operand_pipeline(config).init(1, config.consumer_warps * _ctas(schedule_of(work)))
        if cutlass.const_expr(config.have_scales):
            notes.init(config)
            summaries.init(config)
        cute.arch.mbarrier_init_fence()
    barriers.sync_shared_memory()
    cute.arch.griddepcontrol_wait()  # All that has overlapped the end of the pass that prepares the operands.
    if cutlass.const_expr(config.have_scales):
        cute.arch.griddepcontrol_launch_dependents()

    arguments = (scheduler_of(work, sizes), maps, c_map, b, finish)
    roles.run(config, config.consumer_warps, consume, produce, warp, arguments)
    # A CTA's barriers must exist for as long as its neighbours may arrive on them.
    barriers.meet_cluster()


@cute.jit
def produce(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: Scheduler,
    maps: Maps,
    c_map: TensorMap | None,
    b: Matrix,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_decrease(config.producer_registers)
    if warp == config.consumer_warps:
        with cute.arch.elect_one():
            load.load_tiles(config, maps, scheduler)
    if cutlass.const_expr(config.have_scales):  # noqa: SIM102, as only this one is known when compiling
        if warp == config.consumer_warps + 1:
            summaries.write_all(config)


def consume(
    config: DenseConfig,
    warp: Int32,
    scheduler: Scheduler,
    maps: Maps,
    c_map: TensorMap | None,
    b: Matrix,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_increase(config.consumer_registers)
    largest = (compute_scaled if config.have_scales else compute)(config, warp, scheduler, c_map, b, finish)
    amax.publish_prepared(largest, finish.target.amax)
    staging.drain()


@cute.jit
def compute(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: Scheduler,
    c_map: TensorMap | None,
    b: Matrix,
    finish: Finish,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    cluster_coord, sizes, ctas = scheduler.cluster_coord(), scheduler.sizes, _ctas(scheduler.schedule)
    acc, largest, state = wgmma.accumulators(config.tile_n), Float32(0), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in range(first, end, stride):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        folded = b.scales if cutlass.const_expr(config.operand.bits == 8) else None
        fetched = epilogue.fetch_factors(config, finish.terms, folded, sizes, tile, warp)
        if cutlass.const_expr(config.operand.bits == 8):
            multiply.promote(config, acc, state, tile.k_tiles, warp, ctas)
            epilogue.apply_factors(config, acc, fetched)
        else:
            multiply.accumulate(config, acc, state, tile.k_tiles, warp, ctas)
            if finish.terms.active:
                epilogue.apply_factors(config, acc, fetched)
        largest, state = _store(config, acc, finish, c_map, sizes, tile, warp, largest), state + tile.k_tiles
    return largest


@cute.jit
def compute_scaled(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: Scheduler,
    c_map: TensorMap | None,
    b: Matrix,
    finish: Finish,
) -> Float32:
    """The same for "fp8_block", whose main loop has no registers to keep a tile or its factors in."""
    sizes, acc = scheduler.sizes, wgmma.accumulators(config.tile_n)
    largest, state, index = Float32(0), Int32(0), Int32(0)
    while notes.has_tile(config, index):
        scaled.promote(config, acc, state, notes.read(config, index), warp, _ctas(scheduler.schedule))
        tile, terms = _from_note(scheduler, finish.terms, notes.take(config, index))
        if (finish.terms.active != 0) & (tile.k_tiles > 0):
            fetched = epilogue.fetch_factors(config, terms, None, sizes, tile, warp)
            epilogue.apply_factors(config, acc, fetched)
        largest = _store(config, acc, finish, c_map, sizes, tile, warp, largest)
        state, index = state + tile.k_tiles, index + 1
    return largest


def _from_note(scheduler: Scheduler, terms: Affine, note: WorkTile) -> tuple[WorkTile, Affine]:
    """The tile, and its terms. With no groups, a note has the batch in their place."""
    tile = WorkTile(*map(cute.arch.make_warp_uniform, note))
    batch = note.batch if isinstance(scheduler, GroupedScheduler) else tile.group
    return tile._replace(batch=batch), epilogue.terms_of(scheduler, terms, tile)


def _store(
    config: DenseConfig, acc: cute.Tensor, finish: Finish, c_map: TensorMap | None, *others: Any
) -> Float32:
    if config.is_fused:
        return dense_fused.store_tile(config, acc, finish, c_map, *others)
    return epilogue.store_tile(config, acc, c_map, *others)
