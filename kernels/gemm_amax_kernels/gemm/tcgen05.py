"""Block-scaled C = A·Bᵀ on Blackwell's tensor cores. Three roles pass work along two pipelines.

    producer ──full──▶ stages of A, B and scales ──▶ issuer ──full──▶ two accumulators ──▶ epilogue
    1 thread ◀─empty──      (shared memory)        1 thread ◀─empty──  (tensor memory)     4 warps

A stage is full when TMA has delivered its bytes, and empty when the MMAs of every CTA that the producer
writes to have read it. An accumulator is full when its last MMA is done, and empty when every epilogue
warp has read the columns that the next tile needs.

Under split-K the operands are swapped. A cluster has 128 weights and all tokens, and ends as a narrow one
does.
"""

from collections.abc import Mapping

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32

from gemm_amax_kernels.arch import barriers, tcgen05
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Activation, Affine, Finish, Matrix, Schedule, Sizes, Target
from gemm_amax_kernels.config.schedulers import SplitKWork, StaticGroupedWork
from gemm_amax_kernels.config.tcgen05 import EPILOGUE_WARPS, Tcgen05Config
from gemm_amax_kernels.epilogue import amax, tcgen05_fused
from gemm_amax_kernels.epilogue import narrow as split_sums
from gemm_amax_kernels.epilogue import tcgen05 as epilogue
from gemm_amax_kernels.mainloop.tcgen05 import cta, load
from gemm_amax_kernels.mainloop.tcgen05.load import Maps, Source
from gemm_amax_kernels.scheduler import split_k, static
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.grouped.static import GroupedScheduler

Work = Schedule | SplitKWork | StaticGroupedWork


def sharers(work: Work) -> Schedule:
    """Its cluster is the CTAs that share operands."""
    if isinstance(work, SplitKWork):
        return split_k.alone()
    return work.schedule if isinstance(work, StaticGroupedWork) else work


def launch_shape(config: Tcgen05Config, sizes: Sizes, work: Work) -> Mapping[str, object]:
    if isinstance(work, SplitKWork):
        return split_k.launch_shape(config, sizes, work)
    return static.launch_shape(sharers(work))


def tiles_of(work: Schedule | StaticGroupedWork, sizes: Sizes) -> GroupedScheduler | static.StaticScheduler:
    if isinstance(work, StaticGroupedWork):
        return GroupedScheduler(work, sizes, tables.count(work.table))
    return static.StaticScheduler(work, sizes)


def as_mma_operands(config: Tcgen05Config, a: Matrix, b: Matrix, sizes: Sizes, work: Work) -> list[Source]:
    scale_rows = work.scale_rows if isinstance(work, StaticGroupedWork) else sizes.m
    sources = [Source(a, sizes.m, scale_rows), Source(b, sizes.n, sizes.n)]
    return sources[::-1] if config.is_swapped else sources


@cute.jit
def launch(
    config: Constexpr[Tcgen05Config],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    whole = sizes.as_one_matrix() if cutlass.const_expr(config.is_grouped) else sizes
    left, right = as_mma_operands(config, a, b, whole, work)
    maps = (
        *load.describe(config, left, right, whole, sharers(work)),
        epilogue.describe(config, finish.target, sizes),
    )
    instruction = tcgen05.instruction_descriptor(
        config, left.matrix.layout.is_e5m2, right.matrix.layout.is_e5m2
    )
    kernel(config, *maps, finish.target, instruction, sizes, work, finish.terms, finish.activation).launch(
        **launch_shape(config, sizes, work), **cta.launch_options(config), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[Tcgen05Config],
    a_map: GridConstant[TensorMap],
    b_map: GridConstant[TensorMap],
    sfa_map: GridConstant[TensorMap],
    sfb_map: GridConstant[TensorMap],
    last_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    target: Target,
    instruction: Int32,
    sizes: Sizes,
    work: Work,
    terms: Affine,
    activation: Activation,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps, finish = Maps(a_map, b_map, sfa_map, sfb_map, last_map), Finish(terms, activation, target)
    compute = compute_split if cutlass.const_expr(config.is_swapped) else compute_tiles
    compute(config, warp, maps, c_map, instruction, finish, sizes, work)


@cute.jit
def compute_tiles(
    config: Constexpr[Tcgen05Config],
    warp: Int32,
    maps: Maps,
    c_map: TensorMap | None,
    instruction: Int32,
    finish: Finish,
    sizes: Sizes,
    work: Schedule | StaticGroupedWork,
) -> None:
    tmem = cta.set_up(config, maps, sharers(work), warp)
    scheduler = tiles_of(work, sizes)
    if warp < EPILOGUE_WARPS:
        (tcgen05_fused if cutlass.const_expr(config.is_fused) else epilogue).store_tiles(
            config, tmem, scheduler, c_map, finish, warp
        )
    else:
        cta.fill_accumulators(config, tmem, maps, instruction, scheduler, warp)
    cta.tear_down(config, tmem, warp)


@cute.jit
def compute_split(
    config: Constexpr[Tcgen05Config],
    warp: Int32,
    maps: Maps,
    c_map: None,
    instruction: Int32,
    finish: Finish,
    sizes: Sizes,
    work: SplitKWork,
) -> None:
    tile = split_k.find_tile(config, sizes, work)
    tmem = cta.set_up(config, maps, split_k.alone(), warp)
    if warp < EPILOGUE_WARPS:
        column_terms = split_sums.fetch_terms(finish.terms, sizes, tile)
        epilogue.leave_sums(config, cta.await_accumulator(config, tmem, warp, Int32(0)))
        cta.tear_down(config, tmem, warp)  # after whose barrier every CTA's sums are there
        largest = split_sums.store_tokens(config, finish, column_terms, sizes, work, tile, warp)
        amax.publish(largest, finish.target.amax)
    else:
        cta.fill_accumulators(config, tmem, maps, instruction, split_k.SwappedScheduler(tile, sizes.k), warp)
        cta.tear_down(config, tmem, warp)
    # A CTA's sums must stay until the others have read them.
    cute.arch.sync_warp()
    barriers.sync_cluster()
