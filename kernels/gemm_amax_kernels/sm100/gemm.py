"""Block-scaled C = A·Bᵀ and its amax. Three roles pass work along two rings.

    loader ──full──▶ stages of A, B and scales ──▶ issuer ──full──▶ two accumulators ──▶ epilogue
    1 thread ◀─empty──   (shared memory)         1 thread ◀─empty──  (tensor memory)     4 warps

A stage is full when TMA has delivered its bytes, and empty when the MMAs of every CTA that the loader
writes to have read it. An accumulator is full when its last MMA is done, and empty when every epilogue
warp has read the columns that the next tile needs.
"""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.common import barriers, memory, scheduler, tma
from gemm_amax_kernels.common.arguments import Affine, Layout, Schedule, Sizes, Strides
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm100 import epilogue, load, multiply, shared, tcgen05
from gemm_amax_kernels.sm100.config import EPILOGUE_WARPS, GemmConfig

ISSUER_WARP, LOADER_WARP = EPILOGUE_WARPS, EPILOGUE_WARPS + 1
THREADS = 32 * (LOADER_WARP + 1)


@cute.jit
def launch(
    config: Constexpr[GemmConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    sizes: Sizes,
    a_layout: Layout,
    b_layout: Layout,
    c_strides: Strides,
    schedule: Schedule,
    stream: CUstream,
) -> None:
    b_team = schedule.cluster_m // config.ctas_per_mma
    kernel(
        config,
        load.describe_elements(
            config, config.a_tile, a.toint(), sizes.m, sizes, a_layout, schedule.cluster_n
        ),
        load.describe_elements(config, config.b_tile, b.toint(), sizes.n, sizes, b_layout, b_team),
        tma.describe_scales(
            sfa.toint(), config.blocking, sizes.m, sizes, config.strip_bytes // schedule.cluster_n
        ),
        tma.describe_scales(
            sfb.toint(), config.blocking, sizes.n, sizes, config.strip_bytes // schedule.cluster_m
        ),
        epilogue.boxes(config).describe(c.toint(), sizes, c_strides),
        amax_word.toint(),
        tcgen05.instruction_descriptor(config, a_layout.is_e5m2, b_layout.is_e5m2),
        sizes,
        schedule,
        terms,
    ).launch(
        **scheduler.launch_shape(schedule),
        block=(THREADS, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=1,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[GemmConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    sfa_map: GridConstant[TensorMap],
    sfb_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    amax_word: Int64,
    instruction: Int32,
    sizes: Sizes,
    schedule: Schedule,
    terms: Affine,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(a_map, b_map, sfa_map, sfb_map, c_map)
    tmem = set_up(config, schedule, warp)

    if warp == LOADER_WARP:
        with cute.arch.elect_one():
            load.load_tiles(config, a_map, b_map, sfa_map, sfb_map, sizes, schedule)
    elif warp == ISSUER_WARP:
        if cute.arch.block_idx_in_cluster() % config.ctas_per_mma == 0:
            with cute.arch.elect_one():
                multiply.multiply_tiles(config, tmem, instruction, sizes, schedule)
    else:
        epilogue.store_tiles(config, tmem, c_map, amax_word, terms, sizes, schedule, warp)

    tear_down(config, tmem, warp)


@cute.jit
def set_up(config: Constexpr[GemmConfig], schedule: Schedule, warp: Int32) -> Int32:
    """Make the barriers, and return the address of tensor memory."""
    if cute.arch.thread_idx()[0] == 0:
        shared.operand_ring(config).init(1, multiply.count_readers(config, schedule))
        shared.accumulator_ring(config).init(1, EPILOGUE_WARPS * config.ctas_per_mma)
        cute.arch.mbarrier_init_fence()
    # This also shows that the other CTA of a pair is running, which a joint allocation needs.
    barriers.sync_cluster()
    if warp == ISSUER_WARP:
        tcgen05.allocate(shared.tensor_memory_slot(config), config.ctas_per_mma)
    tcgen05.fence_before_sync()
    cute.arch.sync_threads()
    tcgen05.fence_after_sync()
    return Int32(memory.load("shared", shared.tensor_memory_slot(config), 4)[0])


@cute.jit
def tear_down(config: Constexpr[GemmConfig], tmem: Int32, warp: Int32) -> None:
    """Tensor memory is freed, and shared memory given up, only when no CTA of the cluster needs them."""
    cute.arch.sync_warp()
    tcgen05.fence_before_sync()
    barriers.sync_cluster()
    if warp == ISSUER_WARP:
        tcgen05.fence_after_sync()
        tcgen05.free(tmem, config.ctas_per_mma)
