"""Cᵀ = B·Aᵀ for few tokens. B is decoded in registers, and only an MMA's first operand can be there.

    producer ──full──▶ pipeline ──▶ consumer groups of 8 warps ──▶ epilogue ──▶ C, amax
    helpers  ◀─empty──              decode, multiply

Under split-K a CTA has one tile, and the consumer groups of its cluster add their sums through shared memory.
A grouped kernel is persistent. Its producer claims the tiles and names them in `notes`, and its pipeline runs
on from one to the next, so weights arrive during an epilogue. Helper warps fill what TMA cannot: reordered
tokens, or scales.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32

from gemm_amax_kernels.arch import barriers, tma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Finish, Matrix, Sizes
from gemm_amax_kernels.config.narrow import CONSUMER_GROUP_WARPS, STACKED_REGISTERS, TILE_K, NarrowConfig
from gemm_amax_kernels.config.schedulers import GroupedWork, Scheduler, SplitKWork
from gemm_amax_kernels.epilogue import amax, transposed
from gemm_amax_kernels.epilogue import narrow as split_sums
from gemm_amax_kernels.formats import folding
from gemm_amax_kernels.gemm import roles
from gemm_amax_kernels.mainloop.narrow import consumer_groups, exact, fast, load, promoted, stacked
from gemm_amax_kernels.mainloop.narrow.load import Sources
from gemm_amax_kernels.scheduler import split_k
from gemm_amax_kernels.scheduler.grouped import dynamic, notes
from gemm_amax_kernels.scheduler.static import divide
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Work = SplitKWork | GroupedWork
Tiles = WorkTile | dynamic.Tiles
SCHEDULERS: dict[Scheduler, roles.TileScheduler] = {Scheduler.SPLIT_K: split_k, Scheduler.GROUPED: dynamic}


@cute.jit
def launch(
    config: Constexpr[NarrowConfig],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    kernel(config, *load.describe(config, a, b, sizes, work), a, b, finish, sizes, work).launch(
        **SCHEDULERS[config.scheduler].launch_shape(config, sizes, work),
        **load.register_budget(config),
        block=(config.threads, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=config.ctas_per_sm,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[NarrowConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map, token_map)
        load.init(config)
        SCHEDULERS[config.scheduler].init(config)
        cute.arch.mbarrier_init_fence()
    if cutlass.const_expr(config.is_fast):  # noqa: SIM102, as only this one is known when compiling
        if warp == 1:
            folding.fill_table(config)
    tiles = SCHEDULERS[config.scheduler].start(config, sizes, work)

    sources = Sources(token_map, (weight_map, scale_map), a, b, sizes)
    consume = compute_groups if cutlass.const_expr(config.is_grouped) else compute_split
    roles.run(config, config.consumer_warps, consume, produce, warp, (tiles, sources, finish, sizes, work))
    SCHEDULERS[config.scheduler].end()


@cute.jit
def produce(
    config: Constexpr[NarrowConfig],
    warp: Int32,
    tiles: Tiles,
    sources: Sources,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    if cutlass.const_expr(config.stacked):
        cute.arch.setmaxregister_decrease(STACKED_REGISTERS[0])
    is_alone = cutlass.const_expr(config.is_grouped and config.threads == 32 * (config.consumer_warps + 1))
    if warp == config.consumer_warps or cutlass.const_expr(is_alone):
        with cute.arch.elect_one():
            SCHEDULERS[config.scheduler].produce(config, tiles, load.load_tile, sources, sizes, work)
    else:
        load.help(config, tiles, sources, sizes, work, warp - config.consumer_warps - 1)
    SCHEDULERS[config.scheduler].end_producers()


@cute.jit
def compute_split(
    config: Constexpr[NarrowConfig],
    warp: Int32,
    tile: WorkTile,
    sources: Sources,
    finish: Finish,
    sizes: Sizes,
    work: SplitKWork,
) -> None:
    cute.arch.griddepcontrol_wait()
    column_terms = split_sums.fetch_terms(finish.terms, sizes, tile)
    acc = exact.accumulators(config)
    acc.fill(0.0)
    consumer_group, member = divide(warp, CONSUMER_GROUP_WARPS)
    offsets = exact.find_offsets(config, member)
    if cutlass.const_expr(config.weights.is_promoted):
        places = promoted.locate(config, sources.a, sizes, tile, Int32(0))
        promoted.multiply(config, acc, (consumer_group, tile.k_tiles), offsets, places)
    else:
        for state in cutlass.range(consumer_group, tile.k_tiles, config.consumer_groups, unroll=1):
            exact.multiply_k_tile(config, acc, state, sizes.k - (tile.k_begin + state) * TILE_K, offsets)
        exact.drain(config)

    split_sums.leave_sums(config, acc, consumer_group, exact.thread_rows(config, member))
    barriers.sync_shared_memory()
    largest = split_sums.store_tokens(config, finish, column_terms, sizes, work, tile, warp)
    # The other CTAs' sums have been used, so on Hopper no fence is needed. The ISA does not promise that.
    (cute.arch.cluster_arrive if cutlass.const_expr(config.portable) else cute.arch.cluster_arrive_relaxed)()
    first, end = split_sums.lines_of_warp(config, sizes, work, tile, warp)
    if first < end:
        amax.publish_prepared(largest, finish.target.amax)


def compute_groups(
    config: NarrowConfig,
    warp: Int32,
    tiles: dynamic.Tiles,
    sources: Sources,
    finish: Finish,
    sizes: Sizes,
    work: GroupedWork,
) -> None:
    if config.has_own_table:
        dynamic.wait_and_let_start()
    if config.is_fast:
        fast.compute_tiles(config, finish, sizes, work, warp)
    elif config.stacked:
        cute.arch.setmaxregister_increase(STACKED_REGISTERS[1])
        stacked.compute_tiles(config, finish, sizes, work, warp)
    else:
        compute_tiles(config, sources.a, finish, sizes, work, warp)


@cute.jit
def compute_tiles(
    config: Constexpr[NarrowConfig], a: Matrix, finish: Finish, sizes: Sizes, work: GroupedWork, warp: Int32
) -> None:
    first_state, index = Int32(0), Int32(0)
    consumer_group, member, largest = consumer_groups.of_warp(config, warp), warp & 7, Float32(0)
    acc = exact.accumulators(config)
    rows, offsets = exact.thread_rows(config, member), exact.find_offsets(config, member)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        k_tiles = cute.arch.make_warp_uniform(tile.k_tiles)
        fetched = transposed.fetch(acc, finish.terms, tile, rows, sizes, work.pitches)
        acc.fill(0.0)
        states = consumer_groups.states(config, consumer_group, first_state, k_tiles)
        if cutlass.const_expr(config.weights.is_promoted):
            promoted.multiply(
                config, acc, states, offsets, promoted.locate(config, a, sizes, tile, first_state)
            )
        else:
            exact.multiply(config, acc, states, exact.in_tile(config, offsets, tile, sizes), sizes.k)
        tile = notes.take(config, index)  # again, because the main loop has no registers to keep it in
        first_state, index = first_state + k_tiles, index + 1
        consumer_groups.join(config, acc, consumer_group, tile.m_end - tile.m)
        if consumer_group == 0:
            top = transposed.finish_tile(config, acc, rows, fetched, finish, tile, sizes)
            largest = amax.of([largest, top])
    if (consumer_group == 0) & (index > 0):
        amax.publish_prepared(largest, finish.target.amax)
