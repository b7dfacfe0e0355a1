"""The dense tcgen05 kernel's loader and issuer, on the tiles of a table. `sm100/gemm.py` has the diagram."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import tcgen05
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Activation, Affine, Layout, Schedule, Sizes
from gemm_amax_kernels.config.grouped import Pitches, Target
from gemm_amax_kernels.config.native import NativeConfig
from gemm_amax_kernels.config.tcgen05 import EPILOGUE_WARPS
from gemm_amax_kernels.epilogue import grouped_tcgen05 as epilogue
from gemm_amax_kernels.epilogue.output import Finish
from gemm_amax_kernels.mainloop.tcgen05 import cta, load
from gemm_amax_kernels.mainloop.tcgen05.load import Maps, Source
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.grouped.schedule import as_one_matrix
from gemm_amax_kernels.scheduler.grouped.walk import RaggedWalk


@cute.jit
def launch(
    config: Constexpr[NativeConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    table: cute.Pointer,
    terms: Affine,
    activation: Activation,
    target: Target,
    pitches: Pitches,
    sizes: Sizes,
    a_layout: Layout,
    b_layout: Layout,
    scale_rows: Int32,
    schedule: Schedule,
    stream: CUstream,
) -> None:
    """`sfa` is realigned, and has `scale_rows`."""
    whole = as_one_matrix(sizes)
    tokens = Source(a.toint(), a_layout.strides, whole.m, sfa.toint(), scale_rows)
    weights = Source(b.toint(), b_layout.strides, whole.n, sfb.toint(), whole.n)
    maps = load.describe(config, tokens, weights, whole, schedule)
    instruction = tcgen05.instruction_descriptor(config, a_layout.is_e5m2, b_layout.is_e5m2)
    finish = Finish(terms, activation, target)
    kernel(config, *maps, table.toint(), instruction, finish, pitches, sizes, schedule).launch(
        **scheduler.launch_shape(schedule),
        **cta.launch_options(config),
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[NativeConfig],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    sfa_map: GridConstant[TensorMap],
    sfb_map: GridConstant[TensorMap],
    last_map: GridConstant[TensorMap],
    table: Int64,
    instruction: Int32,
    finish: Finish,
    pitches: Pitches,
    sizes: Sizes,
    schedule: Schedule,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(a_map, b_map, sfa_map, sfb_map, last_map)
    tmem = cta.set_up(config, maps, schedule, warp)
    walk = RaggedWalk(schedule, sizes, table, tables.count(table))
    if warp < EPILOGUE_WARPS:
        epilogue.store_tiles(config, tmem, walk, finish, pitches, warp)
    else:
        cta.fill_accumulators(config, tmem, maps, instruction, walk, warp)
    cta.tear_down(config, tmem, warp)
