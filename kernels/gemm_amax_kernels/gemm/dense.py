"""C = A·Bᵀ and its amax, for K-major operands of 16 bits, or of e4m3 with a scale for each row.

    producer ──full──▶ pipeline of A and B tiles ──▶ 2 consumer warpgroups ──▶ epilogue ──▶ C, amax
    1 thread ◀─empty──                               64 rows each

The producer waits until the consumer warps of every CTA it writes to have left a stage. The consumer warps
wait until all of a stage's bytes have landed. While they store one tile, the producer fills the pipeline for
the next.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32

from gemm_amax_kernels.arch import barriers, tma, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Finish, Matrix, Schedule, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.epilogue import amax, dense_fused, staging
from gemm_amax_kernels.epilogue import dense as epilogue
from gemm_amax_kernels.gemm import roles
from gemm_amax_kernels.mainloop.dense import load, multiply
from gemm_amax_kernels.mainloop.dense.load import Maps
from gemm_amax_kernels.scheduler import static
from gemm_amax_kernels.scheduler.static import StaticScheduler


@cute.jit
def launch(
    config: Constexpr[DenseConfig],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Schedule,
    stream: CUstream,
) -> None:
    maps = load.describe(config, a, b, sizes, work)
    kernel(config, *maps, epilogue.describe(config, finish.target, sizes), b, finish, sizes, work).launch(
        **static.launch_shape(work),
        block=(32 * config.consumer_warps + 128, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[DenseConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Schedule,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(a_map, b_map)
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(*maps, c_map)
        multiply.operand_pipeline(config).init(1, config.consumer_warps * work.ctas)
        cute.arch.mbarrier_init_fence()
    barriers.sync_shared_memory()
    cute.arch.griddepcontrol_wait()  # All that has overlapped the end of the pass that prepares the operands.

    arguments = (StaticScheduler(work, sizes), maps, c_map, b, finish)
    roles.run(config, config.consumer_warps, consume, produce, warp, arguments)
    # A CTA's barriers must exist for as long as its neighbours may arrive on them.
    barriers.meet_cluster()


@cute.jit
def produce(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: StaticScheduler,
    maps: Maps,
    c_map: TensorMap | None,
    b: Matrix,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_decrease(config.producer_registers)
    if warp == config.consumer_warps:
        with cute.arch.elect_one():
            load.load_tiles(config, maps, scheduler)


@cute.jit
def consume(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: StaticScheduler,
    maps: Maps,
    c_map: TensorMap | None,
    b: Matrix,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_increase(config.consumer_registers)
    cluster_coord, sizes, ctas = scheduler.cluster_coord(), scheduler.sizes, scheduler.schedule.ctas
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
        largest = dense_fused.store(config, acc, finish, c_map, sizes, tile, warp, largest)
        state += tile.k_tiles
    amax.publish_prepared(largest, finish.target.amax)
    staging.drain()
