"""Block-scaled C = A·Bᵀ and its amax on SM120's tensor cores, for K-major operands as they are stored.

    producer ──full──▶ stages of A, B and scales ──▶ 8 consumer warps ──▶ dense epilogue ──▶ C, amax
    1 thread ◀─empty──                                16 rows each

A stage is full when TMA has delivered its bytes, and empty when every consumer warp has read it into
registers. While they store one tile, the producer fills the pipeline for the next. No CTA waits for another.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32

from gemm_amax_kernels.arch import tma, warp_mma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Finish, Matrix, Sizes
from gemm_amax_kernels.config.sm120 import Sm120Config
from gemm_amax_kernels.epilogue import amax, dense_fused, staging
from gemm_amax_kernels.epilogue import dense as epilogue
from gemm_amax_kernels.gemm import roles
from gemm_amax_kernels.mainloop.sm120 import load, multiply, shared
from gemm_amax_kernels.mainloop.sm120.load import Maps
from gemm_amax_kernels.mainloop.sm120.multiply import Flavours
from gemm_amax_kernels.scheduler import static
from gemm_amax_kernels.scheduler.grouped.static import Scheduler, Work, schedule_of, scheduler_of


@cute.jit
def launch(
    config: Constexpr[Sm120Config],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    maps = (*load.describe(config, a, b, sizes), epilogue.describe(config, finish.target, sizes))
    kernel(config, *maps, Flavours(a.layout.is_e5m2, b.layout.is_e5m2), finish, sizes, work).launch(
        **static.launch_shape(schedule_of(work)),
        block=(32 * config.consumer_warps + 128, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[Sm120Config],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    a_scale_map: GridConstant[TensorMap],
    b_scale_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    flavours: Flavours,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(a_map, b_map, a_scale_map, b_scale_map)
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(*maps, c_map)
        shared.pipeline(config).init(1, config.consumer_warps)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    arguments = (scheduler_of(work, sizes), maps, c_map, flavours, finish)
    roles.run(config, config.consumer_warps, consume, produce, warp, arguments)


@cute.jit
def produce(
    config: Constexpr[Sm120Config],
    warp: Int32,
    scheduler: Scheduler,
    maps: Maps,
    c_map: TensorMap,
    flavours: Flavours,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_decrease(config.producer_registers)
    if warp == config.consumer_warps:
        with cute.arch.elect_one():
            load.load_tiles(config, maps, scheduler)


@cute.jit
def consume(
    config: Constexpr[Sm120Config],
    warp: Int32,
    scheduler: Scheduler,
    maps: Maps,
    c_map: TensorMap,
    flavours: Flavours,
    finish: Finish,
) -> None:
    cute.arch.setmaxregister_increase(config.consumer_registers)
    cluster_coord, sizes = scheduler.cluster_coord(), scheduler.sizes
    acc, largest, state = warp_mma.accumulators(config.tile_n), Float32(0), Int32(0)
    store = dense_fused.store_tile if cutlass.const_expr(config.is_fused) else epilogue.store_any_type
    first, end, stride = scheduler.cluster_tiles()
    for index in cutlass.range(first, end, stride, unroll=1):
        tile = scheduler.tile(config, cluster_coord, index)
        terms = epilogue.terms_of(scheduler, finish.terms, tile)
        fetched = epilogue.fetch_factors(config, terms, None, sizes, tile, warp)
        multiply.accumulate(config, acc, state, tile, warp, sizes.k, flavours)
        if (finish.terms.active != 0) & (tile.k_tiles > 0):
            epilogue.apply_factors(config, acc, fetched)
        largest, state = store(config, acc, finish, c_map, sizes, tile, warp, largest), state + tile.k_tiles
    amax.publish(largest, finish.target.amax)
    staging.drain()
