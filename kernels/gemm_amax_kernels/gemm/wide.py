"""Cᵀ = B·Aᵀ for tiles of 128 weights × up to 256 tokens, with B decoded in registers.

    loader ──full──▶ ring of stages ──▶ 2 warpgroups of 64 weights ──▶ C, amax
           ◀─empty──                    decode, multiply             └─▶ partial sums, for another cluster

While one warpgroup decodes, the other's MMAs run. The two CTAs of a cluster each load half of the tokens,
for both, so a loader waits for the math warps of both. It fills the ring for the next piece while they
store this one.
"""

from types import ModuleType
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import barriers, tma, wgmma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Sizes
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS
from gemm_amax_kernels.config.wide import MATH_WARPS, PAIR, STEP_K, TILE_WEIGHTS, Shares, WideConfig, Work
from gemm_amax_kernels.epilogue import staging
from gemm_amax_kernels.epilogue import wide as epilogue
from gemm_amax_kernels.mainloop.wide import exact, fast, layout
from gemm_amax_kernels.scheduler import partials
from gemm_amax_kernels.scheduler import stream_k as schedule
from gemm_amax_kernels.scheduler.stream_k import Piece

BOTH_CTAS = 0b11


class Maps(NamedTuple):
    tokens: TensorMap
    weights: TensorMap
    scales: TensorMap


def main_loop(config: WideConfig) -> ModuleType:
    """Both modules have `set_up` and `multiply`."""
    return fast if config.is_fast else exact


def describe(
    config: WideConfig, tokens: Int64, weights: Int64, scales: Int64, sizes: Sizes, work: Any
) -> Maps:
    token_extents = (work.token_bytes, sizes.m, sizes.l)
    weight_extents = (Int64(sizes.k) * config.weights.element.bits // 8, sizes.n, sizes.l)
    return Maps(
        tma.describe(tokens, token_extents, work.token_strides, config.box_tokens),
        tma.describe(
            weights, weight_extents, work.weight_strides, TILE_WEIGHTS, config.weight_line_bytes, True
        ),
        tma.describe_scales(scales, config.weights.blocking, sizes.n, sizes, ATOM_BYTES),
    )


def launch_options(config: WideConfig, clusters: Int32) -> dict[str, Any]:
    return {
        "grid": (clusters * PAIR, 1, 1),
        "cluster": (PAIR, 1, 1),
        "block": (32 * MATH_WARPS + 128, 1, 1),
        "smem": config.shared_bytes,
        "min_blocks_per_mp": config.ctas_per_sm,
        "use_pdl": True,
    }


@cute.jit
def launch(
    config: Constexpr[WideConfig],
    tokens: cute.Pointer,
    weights: cute.Pointer,
    scales: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    sizes: Sizes,
    work: Work,
    shares: Shares,
    stream: CUstream,
) -> None:
    kernel(
        config,
        *describe(config, tokens.toint(), weights.toint(), scales.toint(), sizes, work),
        epilogue.describe_c(config, c.toint(), sizes, work.c_strides),
        c.toint(),
        amax_word.toint(),
        terms,
        sizes,
        work,
        shares,
    ).launch(**launch_options(config, shares.clusters), stream=stream)


@cute.kernel
def kernel(
    config: Constexpr[WideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    c_map: GridConstant[TensorMap],
    c: Int64,
    amax_word: Int64,
    terms: Affine,
    sizes: Sizes,
    work: Work,
    shares: Shares,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    set_up(config, (weight_map, scale_map, token_map, c_map), warp)
    cute.arch.griddepcontrol_launch_dependents()

    if warp < MATH_WARPS:
        cute.arch.setmaxregister_increase(config.math_registers)
        cute.arch.griddepcontrol_wait()
        compute_pieces(config, epilogue.Results(c, c_map, amax_word), terms, sizes, work, shares)
        staging.drain()
    else:
        cute.arch.setmaxregister_decrease(config.loader_registers)
        if warp == MATH_WARPS:
            with cute.arch.elect_one():
                load_pieces(config, Maps(token_map, weight_map, scale_map), sizes, shares)
        cute.arch.sync_warp()
    # A CTA's barriers must exist for as long as its neighbour may arrive on them.
    barriers.meet_cluster()


@cute.jit
def set_up(config: Constexpr[WideConfig], maps: tuple, warp: Int32) -> None:
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(*maps)
        layout.ring(config).init(1, MATH_WARPS * PAIR)
        cute.arch.mbarrier_init_fence()
    if warp == 1:
        main_loop(config).set_up(config)
    barriers.sync_cluster()


@cute.jit
def load_pieces(
    config: Constexpr[WideConfig], maps: Maps, sizes: Sizes, shares: Shares, announce: Constexpr[Any] = None
) -> None:
    """It calls any `announce(config, index, piece)` before it loads a piece."""
    turn = Int32(0)
    for index in cutlass.range(schedule.count_pieces(shares), unroll=1):
        own = schedule.afresh(shares, turn) if cutlass.const_expr(config.is_short_of_registers) else shares
        piece = schedule.find_piece(own, sizes, config.tile_tokens, index)
        if cutlass.const_expr(announce):
            announce(config, index, piece)
        first, end = piece.first_step * config.stages_per_step, piece.end_step * config.stages_per_step
        cute.arch.griddepcontrol_wait()  # as late as can be. After the first time it is free.
        for line in cutlass.range(first, end, unroll=1):
            load_stage(config, maps, piece, line, turn)
            turn += 1


def load_stage(config: WideConfig, maps: Maps, piece: Piece, line: Int32, turn: Int32) -> None:
    """The tokens' `line`-th 128 bytes, and the elements and scales that meet them."""
    stage, full = layout.stage(config, turn), layout.ring(config).full(turn)
    layout.ring(config).wait_empty(turn)
    barriers.arrive_expecting(full, config.stage_bytes)
    load_weights(config, maps, piece.weight_row, piece.weight_batch, line, stage, full)
    half = cute.arch.block_idx_in_cluster() * config.box_tokens
    at = (line * LINE_BYTES, piece.token_row + half, piece.token_batch)
    tma.multicast(maps.tokens, at, stage.tokens + half * LINE_BYTES, full, BOTH_CTAS)


def load_weights(
    config: WideConfig, maps: Maps, row: Int32, batch: Int32, line: Int32, stage: layout.Stage, full: Int32
) -> None:
    tma.load(maps.weights, (line * config.weight_line_bytes, row, batch), stage.weights, full)
    atom = line // (ATOM_BLOCKS * config.weights.blocking.size // config.stage_k)
    tma.load(maps.scales, (atom * (ATOM_BYTES // tma.RUN_UNIT), row // ATOM_ROWS, batch), stage.scales, full)


@cute.jit
def compute_pieces(
    config: Constexpr[WideConfig],
    results: epilogue.Results,
    terms: Affine,
    sizes: Sizes,
    work: Work,
    shares: Shares,
) -> None:
    acc = wgmma.accumulators(config.tile_tokens)
    turn = Int32(0)
    for index in cutlass.range(schedule.count_pieces(shares), unroll=1):
        piece = schedule.find_piece(shares, sizes, config.tile_tokens, index)
        steps = piece.end_step - piece.first_step
        main_loop(config).multiply(config, acc, turn, steps, sizes.k - piece.first_step * STEP_K)
        turn += steps * config.stages_per_step
        if piece.end_step < shares.steps:
            partials.leave(config, acc, work.partials)
        else:
            fetched = epilogue.fetch(config, terms, sizes, piece)
            partials.collect(config, acc, work.partials, shares, piece.first_step)
            epilogue.apply_terms(config, acc, terms, fetched)
            epilogue.store_tile(config, acc, results, sizes, work, piece)
