"""Cᵀ = B·Aᵀ for tiles of 128 weights × up to 288 tokens, with B decoded in registers.

    producer ──full──▶ pipeline ──▶ 2 warpgroups of 64 weights ──▶ epilogue ──▶ C, amax
       │     ◀─empty──              decode, multiply       ▲   └─▶ partial sums, under stream-K
       └─▶ notes ──▶ scouts ──▶ scales and terms ──────────┘ (grouped)

While one warpgroup decodes, the other's MMAs run, and the producer fills the pipeline for the next tile while
they store this one. Under stream-K the two CTAs of a cluster share their tokens, so a producer waits for the
math warps of both. A group's last tile is seldom full, so a grouped kernel has its main loop in several
widths.
"""

from types import ModuleType
from typing import cast

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32

from gemm_amax_kernels.arch import ptx, tma, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Finish, Matrix, Sizes
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.schedulers import GroupedWork, Scheduler, StreamKWork
from gemm_amax_kernels.config.wide import CONSUMER_WARPS, PAIR, TILE_K, WideConfig
from gemm_amax_kernels.epilogue import pairs, scouts, staging
from gemm_amax_kernels.epilogue import wide as plain
from gemm_amax_kernels.gemm import roles
from gemm_amax_kernels.mainloop.wide import exact, fast, layout, load, reordered
from gemm_amax_kernels.mainloop.wide.load import Maps
from gemm_amax_kernels.scheduler import partials, stream_k
from gemm_amax_kernels.scheduler.grouped import dynamic, notes
from gemm_amax_kernels.scheduler.partials import Partials

Work = StreamKWork | GroupedWork
SCHEDULERS: dict[Scheduler, roles.TileScheduler] = {Scheduler.STREAM_K: stream_k, Scheduler.GROUPED: dynamic}
EPILOGUES: dict[Epilogue, plain.WideEpilogue] = {Epilogue.PLAIN: plain, Epilogue.FUSED: pairs}


@cute.jit
def launch(
    config: Constexpr[WideConfig],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    maps = load.describe(config, a, b, sizes, work.token_bytes)
    c_maps = EPILOGUES[config.epilogue].describe(config, finish.target, sizes)
    kernel(config, *maps, *c_maps, b, finish, sizes, work).launch(
        **SCHEDULERS[config.scheduler].launch_shape(config, sizes, work),
        block=(32 * CONSUMER_WARPS + 128, 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=config.ctas_per_sm,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[WideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    gated_map: GridConstant[TensorMap],
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map, token_map, None if cutlass.const_expr(config.is_fused) else c_map)
        layout.pipeline(config).init(1, CONSUMER_WARPS * config.cluster)
        SCHEDULERS[config.scheduler].init(config)
        scouts.init(config)
        cute.arch.mbarrier_init_fence()
    if cutlass.const_expr(config.is_fast) and warp == 1:
        fast.set_up(config)
    tiles = SCHEDULERS[config.scheduler].start(config, sizes, work)

    maps = Maps(token_map, weight_map, scale_map, sizes)
    roles.run(
        config,
        CONSUMER_WARPS,
        consume,
        produce,
        warp,
        (tiles, maps, (c_map, gated_map), b, finish, sizes, work),
    )
    SCHEDULERS[config.scheduler].end()


@cute.jit
def produce(
    config: Constexpr[WideConfig],
    warp: Int32,
    tiles: tuple,
    maps: Maps,
    c_maps: tuple,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    cute.arch.setmaxregister_decrease(config.producer_registers)
    load_tile = load.load_own_tile if cutlass.const_expr(config.cluster == 1) else load.load_shared_tile
    if warp == CONSUMER_WARPS:
        with cute.arch.elect_one():
            SCHEDULERS[config.scheduler].produce(config, tiles, load_tile, maps, sizes, work)
    elif cutlass.const_expr(config.scouts):
        scouts.run(
            config, b.scales, finish.terms, sizes, cast(GroupedWork, work).pitches, warp - CONSUMER_WARPS - 1
        )
    SCHEDULERS[config.scheduler].end_producers()


def consume(
    config: WideConfig,
    warp: Int32,
    tiles: tuple,
    maps: Maps,
    c_maps: tuple,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    cute.arch.setmaxregister_increase(config.consumer_registers)
    (compute_groups if config.is_grouped else compute_shares)(config, c_maps, finish, sizes, work)
    staging.drain()


def _main_loop(config: WideConfig) -> ModuleType:
    return fast if config.is_fast else reordered if config.reordered else exact


@cute.jit
def compute_shares(
    config: Constexpr[WideConfig], c_maps: tuple, finish: Finish, sizes: Sizes, work: StreamKWork
) -> None:
    cute.arch.griddepcontrol_wait()
    acc, state = wgmma.accumulators(config.tile_tokens), Int32(0)
    for index in cutlass.range(stream_k.count_tiles(work.shares), unroll=1):
        tile = stream_k.await_tile(config, index, layout.pipeline(config), state, sizes, work)
        span = (state, tile.k_tiles, sizes.k - tile.k_begin * TILE_K)
        if cutlass.const_expr(config.chunked):
            reordered.multiply_in_chunks(config, acc, *span, work.chunks)
        else:
            _main_loop(config).multiply(config, acc, *span)
        state += tile.k_tiles * config.stages_per_k_tile
        tile = stream_k.recall_tile(config, index, tile, sizes)
        if tile.k_end < work.shares.k_tiles:
            partials.leave(config, acc, Partials(work.partials, PAIR))
        else:
            fetched = EPILOGUES[config.epilogue].prefetch(config, finish.terms, sizes, tile)
            partials.reduce(config, acc, Partials(work.partials, PAIR), work.shares, tile, state)
            EPILOGUES[config.epilogue].store(config, acc, fetched, finish, c_maps, tile, sizes)


@cute.jit
def compute_groups(
    config: Constexpr[WideConfig], c_maps: tuple, finish: Finish, sizes: Sizes, work: GroupedWork
) -> None:
    acc, state, index = wgmma.accumulators(config.tile_tokens), Int32(0), Int32(0)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        k_tiles = cute.arch.make_warp_uniform(tile.k_tiles)
        is_wanted = (k_tiles > 0) & pairs.has_columns(tile, sizes)
        width = cute.arch.make_warp_uniform(ptx.select(is_wanted, load.width_of(config, tile), Int32(0)))
        span, tops = (state, k_tiles, sizes.k), scouts.take_tops(config, index)
        multiply(config, len(config.widths), acc, width, span, index, tops, finish.terms, tile.group)
        tile = notes.take(config, index)  # again, because the main loop has no registers to keep it in
        pairs.store_tile(config, acc, finish, c_maps, tile, sizes)
        state, index = state + k_tiles * config.stages_per_k_tile, index + 1


@cute.jit
def multiply(
    config: Constexpr[WideConfig],
    choices: Constexpr[int],
    acc: cute.Tensor,
    width: Int32,
    span: tuple,
    index: Int32,
    tops: tuple,
    terms: Affine,
    group: Int32,
) -> None:
    """With one of the first `choices` widths, and then the terms. With none, the stages pass unread.

    `span` is the first state, the count of k-tiles, and K.
    """
    if cutlass.const_expr(choices == 0):
        for state in cutlass.range(span[0], span[0] + span[1] * config.stages_per_k_tile, unroll=1):
            layout.pipeline(config).wait_full(state)
            layout.pipeline(config).release(state)
        acc.fill(0.0)
        scouts.drop_terms(config, index)
    elif width == config.widths[choices - 1]:
        sums = wgmma.accumulators(config.widths[choices - 1])
        if cutlass.const_expr(config.is_fast):
            fast.multiply(config, sums, *span, tops)
        else:
            exact.multiply(config, sums, span[0], span[1], span[2], group)
        scouts.apply_terms(config, index, sums, tops, terms)
        wgmma.extend(sums, acc)
    else:
        multiply(config, choices - 1, acc, width, span, index, tops, terms, group)
