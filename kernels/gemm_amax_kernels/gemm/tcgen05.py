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

from gemm_amax_kernels.arch import tcgen05
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Layout, Schedule, Sizes, Strides
from gemm_amax_kernels.config.tcgen05 import EPILOGUE_WARPS, GemmConfig
from gemm_amax_kernels.epilogue import tcgen05 as epilogue
from gemm_amax_kernels.mainloop.tcgen05 import cta, load
from gemm_amax_kernels.mainloop.tcgen05.load import Maps, Source
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.walk import DenseWalk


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
    left = Source(a.toint(), a_layout.strides, sizes.m, sfa.toint(), sizes.m)
    right = Source(b.toint(), b_layout.strides, sizes.n, sfb.toint(), sizes.n)
    kernel(
        config,
        *load.describe(config, left, right, sizes, schedule),
        epilogue.boxes(config).describe(c.toint(), sizes, c_strides),
        amax_word.toint(),
        tcgen05.instruction_descriptor(config, a_layout.is_e5m2, b_layout.is_e5m2),
        sizes,
        schedule,
        terms,
    ).launch(
        **scheduler.launch_shape(schedule),
        **cta.launch_options(config),
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[GemmConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    sfa_map: GridConstant[TensorMap],
    sfb_map: GridConstant[TensorMap],
    last_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    amax_word: Int64,
    instruction: Int32,
    sizes: Sizes,
    schedule: Schedule,
    terms: Affine,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(a_map, b_map, sfa_map, sfb_map, last_map)
    tmem = cta.set_up(config, maps, schedule, warp)
    if warp < EPILOGUE_WARPS:
        epilogue.store_tiles(config, tmem, c_map, amax_word, terms, sizes, schedule, warp)
    else:
        cta.fill_accumulators(config, tmem, maps, instruction, DenseWalk(schedule, sizes.k), warp)
    cta.tear_down(config, tmem, warp)
