"""Cᵀ = B·Aᵀ with B decoded in registers, since only wgmma's first operand can come from there.

    weight loader ──┐ full                                              cluster of `splits` CTAs along K
    token loader  ──┴─────▶ ring of stages ──▶ 2 math warpgroups ──▶ sums in shared memory ──▶ C, amax
                  ◀─empty──                    decode, wgmma

A CTA has one tile, and one split of K. The weight loader starts at once. The token loader first waits
for the launch before this one, which makes the tokens, so that launch hides behind the filling of the ring.
"""

from types import ModuleType

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, barriers, tma
from gemm_amax_kernels.common.arguments import Affine, Sizes
from gemm_amax_kernels.common.formats import ceil_div
from gemm_amax_kernels.common.memory import LINE_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.streaming import epilogue, grouped_weights, layout, scaled_weights
from gemm_amax_kernels.sm90.streaming.config import MATH_WARPS, STEP_K, ScaledWeights, StreamConfig, Work
from gemm_amax_kernels.sm90.streaming.layout import Place

WEIGHT_WARP, TOKEN_WARP = MATH_WARPS, MATH_WARPS + 1
LINES_PER_STEP = 2 * STEP_K // LINE_BYTES


def is_scaled(config: StreamConfig) -> bool:
    """Block-scaled weights meet the matrix that `tokens` makes. Grouped ones meet the caller's A."""
    return isinstance(config.weights, ScaledWeights)


def decoder(config: StreamConfig) -> ModuleType:
    return scaled_weights if is_scaled(config) else grouped_weights


@cute.jit
def launch(
    config: Constexpr[StreamConfig],
    tokens: cute.Pointer,
    weights: cute.Pointer,
    scales: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    """`amax_word` may be null."""
    k = ceil_div(sizes.k, STEP_K) * STEP_K if cutlass.const_expr(is_scaled(config)) else sizes.k
    token_map = tma.describe(
        tokens.toint(), (2 * k, sizes.m * work.parts, sizes.l), work.token_strides, config.tile_tokens
    )
    weight_maps = decoder(config).describe(config.weights, weights.toint(), scales.toint(), sizes, work)
    token_tiles, weight_tiles = layout.count_tiles(config, sizes, work)
    kernel(
        config, token_map, *weight_maps, scales.toint(), c.toint(), amax_word.toint(), terms, sizes, work
    ).launch(
        grid=(token_tiles * weight_tiles * sizes.l * work.splits, 1, 1),
        cluster=(work.splits, 1, 1),
        block=(32 * (TOKEN_WARP + 1), 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=config.ctas_per_sm,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=is_scaled(config),
    )


@cute.kernel
def kernel(
    config: Constexpr[StreamConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    scales: Int64,
    c: Int64,
    amax_word: Int64,
    terms: Affine,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map, token_map)
        layout.ring(config).init(2, MATH_WARPS)
        cute.arch.mbarrier_init_fence()
    place = layout.find_place(config, sizes, work)
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < MATH_WARPS:
        compute_tile(config, scales, c, amax_word, terms, sizes, work, place, warp)
    else:
        with cute.arch.elect_one():
            if warp == WEIGHT_WARP:
                load_weights(config, weight_map, scale_map, place)
            else:
                load_tokens(config, token_map, place)
        cute.arch.sync_warp()
        barriers.sync_cluster()
        cute.arch.cluster_arrive_relaxed()
    # A CTA's sums must stay until the others have read them.
    cute.arch.cluster_wait()


@cute.jit
def load_weights(
    config: Constexpr[StreamConfig], weight_map: TensorMap, scale_map: TensorMap, place: Place
) -> None:
    for turn in cutlass.range(place.steps, unroll=1):
        layout.ring(config).wait_empty(turn)
        full, stage = layout.ring(config).full(turn), layout.stage(config, turn)
        barriers.arrive_expecting(full, config.weight_bytes + config.weights.scale_bytes)
        decoder(config).load(
            config.weights, (weight_map, scale_map), place, place.first_step + turn, stage, full
        )


@cute.jit
def load_tokens(config: Constexpr[StreamConfig], token_map: TensorMap, place: Place) -> None:
    cute.arch.griddepcontrol_wait()
    for turn in cutlass.range(place.steps, unroll=1):
        layout.ring(config).wait_empty(turn)
        full = layout.ring(config).full(turn)
        barriers.arrive_expecting(full, config.token_bytes)
        for line in cutlass.range_constexpr(LINES_PER_STEP):
            at = (
                ((place.first_step + turn) * LINES_PER_STEP + line) * LINE_BYTES,
                place.token_row,
                place.batch,
            )
            tma.load(token_map, at, token_line(config, turn, line), full)


def token_line(config: StreamConfig, turn: Int32, line: int) -> Int32:
    return layout.stage(config, turn).tokens + line * config.tile_tokens * LINE_BYTES


@cute.jit
def compute_tile(
    config: Constexpr[StreamConfig],
    scales: Int64,
    c: Int64,
    amax_word: Int64,
    terms: Affine,
    sizes: Sizes,
    work: Work,
    place: Place,
    warp: Int32,
) -> None:
    column_terms = epilogue.fetch_terms(terms, sizes, place)
    acc = wgmma.accumulators(config.tile_tokens)
    acc.fill(0.0)
    fetched = decoder(config).fetch_ahead(scales, sizes, work, place, place.first_step, warp)
    for turn in cutlass.range(place.steps, unroll=1):
        step = place.first_step + turn
        upcoming = decoder(config).fetch_ahead(scales, sizes, work, place, step + 1, warp)
        multiply_step(config, acc, fetched, turn, sizes.k - step * STEP_K, warp)
        fetched = upcoming

    epilogue.leave_sums(acc, decoder(config).thread_rows(warp))
    barriers.sync_cluster()
    largest = epilogue.store_tokens(config, c, column_terms, sizes, work, place, warp)
    cute.arch.cluster_arrive_relaxed()
    first, end = epilogue.lines_of_warp(config, sizes, work, place, warp)
    if (amax_word != 0) & (first < end):
        amax.publish(largest, amax_word)


def multiply_step(
    config: StreamConfig, acc: cute.Tensor, fetched: list[Uint32], turn: Int32, k_left: Int32, warp: Int32
) -> None:
    """The second line's weights are decoded while the first line's MMAs run."""
    ring = layout.ring(config)
    ring.wait_full(turn)
    rows = decoder(config).decode(config, layout.stage(config, turn), fetched, k_left, warp)
    pairs = len(rows[0]) // LINES_PER_STEP
    for line in range(LINES_PER_STEP):
        part = [row[line * pairs : (line + 1) * pairs] for row in rows]
        wgmma.multiply_registers(config.operand, acc, part, token_line(config, turn, line))
    wgmma.wait(0)
    barriers.arrive(ring.empty(turn), when=cute.arch.lane_idx() == 0)
