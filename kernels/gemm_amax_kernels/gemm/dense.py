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
from gemm_amax_kernels.scheduler import static
from gemm_amax_kernels.scheduler.static import StaticScheduler

# The producer's warpgroup gives its registers to the two that hold accumulators.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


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
    maps = *load.describe(config, a, b, sizes, work), epilogue.describe(config, finish.target, sizes)
    kernel(config, *maps, b, finish, sizes, work).launch(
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
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(a_map, b_map)
        multiply.operand_pipeline(config).init(1, config.consumer_warps * work.cluster_m * work.cluster_n)
        cute.arch.mbarrier_init_fence()
    barriers.sync_cluster()
    cute.arch.griddepcontrol_wait()  # All that has overlapped the end of the pass that prepares the operands.

    scheduler = StaticScheduler(work, sizes)
    roles.run(
        config, config.consumer_warps, consume, produce, warp, (scheduler, (a_map, b_map, c_map), b, finish)
    )
    # A CTA's barriers must exist for as long as its neighbours may arrive on them.
    barriers.sync_cluster()


@cute.jit
def produce(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: StaticScheduler,
    maps: tuple,
    b: Matrix,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
    if warp == config.consumer_warps:
        with cute.arch.elect_one():
            load.load_tiles(config, maps[0], maps[1], scheduler)


@cute.jit
def consume(
    config: Constexpr[DenseConfig],
    warp: Int32,
    scheduler: StaticScheduler,
    maps: tuple,
    b: Matrix,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
    cluster_coord, sizes = scheduler.cluster_coord(), scheduler.sizes
    k_tiles, ctas = (
        load.count_k_tiles(config, sizes),
        scheduler.schedule.cluster_m * scheduler.schedule.cluster_n,
    )
    acc, largest, state = wgmma.accumulators(config.tile_n), Float32(0), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in range(first, end, stride):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        fetched = epilogue.fetch_factors(config, finish.terms, b.scales, sizes, tile, warp)
        if cutlass.const_expr(config.operand.bits == 8):
            multiply.promote(config, acc, state, k_tiles, warp, ctas)
            epilogue.apply_factors(config, acc, fetched)
        else:
            multiply.accumulate(config, acc, state, k_tiles, warp, ctas)
            if finish.terms.active:
                epilogue.apply_factors(config, acc, fetched)
        if cutlass.const_expr(config.is_fused):
            largest = dense_fused.store_tile(config, acc, finish, sizes, tile, warp, largest)
        else:
            largest = epilogue.store_tile(config, acc, maps[2], sizes, tile, warp, largest)
        state += k_tiles
    amax.publish_prepared(largest, finish.target.amax)
    if cutlass.const_expr(not config.is_fused):
        staging.drain()
