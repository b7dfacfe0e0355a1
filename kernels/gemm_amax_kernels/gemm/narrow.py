"""Cᵀ = B·Aᵀ with B decoded in registers, since only wgmma's first operand can come from there.

    loader ──full──▶ ring of stages ──▶ crews of 8 warps ──▶ sums in shared memory ──▶ C, amax
           ◀─empty──                    decode, multiply     of the cluster's CTAs

A cluster has one tile, and each of its CTAs one split of K. The kernel starts while the one before it
still runs, and spends that time bringing its first weights into L2.
"""

from types import ModuleType
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import barriers, tma, warp_mma, wgmma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import CREW_WARPS, STEP_K, ScaledWeights, StreamConfig, Work
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.epilogue import narrow as epilogue
from gemm_amax_kernels.formats import groupwise_weights, scaled_weights
from gemm_amax_kernels.mainloop.narrow import layout, reordering
from gemm_amax_kernels.mainloop.narrow.layout import Place
from gemm_amax_kernels.passes import tokens as tokens_kernel
from gemm_amax_kernels.scheduler import static as scheduler

WARM_STEPS = 2  # more would hold up the loads behind them
LINES_PER_STEP = 2 * STEP_K // LINE_BYTES


def is_scaled(config: StreamConfig) -> bool:
    return isinstance(config.weights, ScaledWeights)


def follows_a_pass(config: StreamConfig) -> bool:
    """Whether A is the matrix that `tokens` makes, and not the caller's."""
    return is_scaled(config) and not config.in_place


def decoder(config: StreamConfig) -> ModuleType:
    """Both modules have `describe`, `boxes`, `thread_rows`, `find_offsets`, `read` and `decode`."""
    return scaled_weights if is_scaled(config) else groupwise_weights


def multiplier(config: StreamConfig) -> ModuleType:
    return wgmma if config.uses_wgmma else warp_mma


def count_threads(config: StreamConfig) -> int:
    """The math warps, the loader, and those that reorder tokens or load the scales of groupwise weights."""
    return 32 * (config.math_warps + 1 + (config.reordering_warps if is_scaled(config) else 1))


def register_budget_threads(config: StreamConfig) -> int:
    """Two crews would take all of an SM's registers, and then could not start beside the tokens kernel."""
    guests = tokens_kernel.THREADS if follows_a_pass(config) and config.crews == 2 else 0
    return count_threads(config) + guests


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
    k = ceil_div(sizes.k, STEP_K) * STEP_K if cutlass.const_expr(follows_a_pass(config)) else sizes.k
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
        block=(count_threads(config), 1, 1),
        smem=config.shared_bytes,
        max_number_threads=(register_budget_threads(config), 1, 1),
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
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
        init_barriers(config)
        cute.arch.mbarrier_init_fence()
    place = layout.find_place(config, sizes, work)
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < config.math_warps:
        compute_tile(config, c, amax_word, terms, sizes, work, place, warp)
    else:
        if warp == config.math_warps:
            with cute.arch.elect_one():
                load_tile(config, token_map, weight_map, scale_map, place)
        elif cutlass.const_expr(config.in_place):
            reordering.reorder_tile(config, place, warp - config.math_warps - 1)
        elif cutlass.const_expr(not is_scaled(config)):
            groupwise_weights.load_scales(config, scales, sizes, work, place)
        cute.arch.sync_warp()
        barriers.sync_cluster()
        cute.arch.cluster_arrive_relaxed()
    # A CTA's sums must stay until the others have read them.
    cute.arch.cluster_wait()


def init_barriers(config: StreamConfig) -> None:
    """The loader fills a stage. So does every lane of a warp that reorders it, or loads groupwise scales."""
    layout.ring(config).init(1 if follows_a_pass(config) else 1 + 32, CREW_WARPS)
    for turn in range(config.landings):
        barriers.init(layout.landings(config).full(turn), 1)


@cute.jit
def load_tile(
    config: Constexpr[StreamConfig],
    token_map: TensorMap,
    weight_map: TensorMap,
    scale_map: TensorMap,
    place: Place,
) -> None:
    for turn in cutlass.range(cutlass.min(WARM_STEPS, place.steps), unroll=1):
        warm_stage(config, (weight_map, scale_map), place, turn)
    cute.arch.griddepcontrol_wait()
    for turn in cutlass.range(place.steps, unroll=1):
        layout.ring(config).wait_empty(turn)
        load_stage(config, token_map, (weight_map, scale_map), place, turn)


def warm_stage(config: StreamConfig, weight_maps: tuple, place: Place, turn: Int32) -> None:
    boxes = decoder(config).boxes(config.weights, place, place.first_step + turn)
    for source, at in zip(weight_maps, boxes, strict=False):
        tma.warm(source, at)


def load_stage(
    config: StreamConfig, token_map: TensorMap, weight_maps: tuple, place: Place, turn: Int32
) -> None:
    step, load = place.first_step + turn, tma.load_locally if config.portable else tma.load
    landed = (layout.landings if config.in_place else layout.ring)(config).full(turn)
    load_weights(config, weight_maps, place, step, turn, 0 if config.in_place else config.token_bytes)
    if config.in_place:
        barriers.arrive_expecting(landed, config.token_bytes)
    for line in range(LINES_PER_STEP):
        at = ((step * LINES_PER_STEP + line) * LINE_BYTES, place.token_row, place.batch)
        load(token_map, at, token_line(config, turn, line), landed)


def load_weights(
    config: StreamConfig,
    maps: tuple,
    place: Place,
    step: Int32,
    turn: Int32,
    more: int,
    policy: Int64 | None = None,
) -> None:
    """The stage is full when they have come, and `more` bytes. A portable copy takes no `policy` for L2."""
    stage, full = layout.stage(config, turn), layout.ring(config).full(turn)
    weight_bytes = config.weight_bytes + (config.weights.scale_bytes if is_scaled(config) else 0)
    barriers.arrive_expecting(full, weight_bytes + more)
    boxes = decoder(config).boxes(config.weights, place, step)
    for source, at, target in zip(maps, boxes, (stage.weights, stage.scales), strict=False):
        if config.portable:
            tma.load_locally(source, at, target, full)
        else:
            tma.load(source, at, target, full, policy=policy)


def token_line(config: StreamConfig, turn: Int32, line: int) -> Int32:
    return layout.stage(config, turn).tokens + line * config.tile_tokens * LINE_BYTES


@cute.jit
def compute_tile(
    config: Constexpr[StreamConfig],
    c: Int64,
    amax_word: Int64,
    terms: Affine,
    sizes: Sizes,
    work: Work,
    place: Place,
    warp: Int32,
) -> None:
    cute.arch.griddepcontrol_wait()
    column_terms = epilogue.fetch_terms(terms, sizes, place)
    acc = multiplier(config).accumulators(config.tile_tokens)
    acc.fill(0.0)
    crew, member = scheduler.divide(warp, CREW_WARPS)
    offsets = find_offsets(config, member)
    for turn in cutlass.range(crew, place.steps, config.crews, unroll=1):
        multiply_step(config, acc, turn, sizes.k - (place.first_step + turn) * STEP_K, offsets)
    multiplier(config).wait(0)

    epilogue.leave_sums(config, acc, crew, decoder(config).thread_rows(member))
    barriers.sync_cluster()
    largest = epilogue.store_tokens(config, c, terms, column_terms, sizes, work, place, warp)
    done_reading(config)
    first, end = epilogue.lines_of_warp(config, sizes, work, place, warp)
    if first < end:
        amax.publish_prepared(largest, amax_word)


def done_reading(config: StreamConfig) -> None:
    """The other CTAs' sums have been used, so on Hopper no fence is needed. The ISA does not promise that."""
    (cute.arch.cluster_arrive if config.portable else cute.arch.cluster_arrive_relaxed)()


def find_offsets(config: StreamConfig, warp: Int32) -> tuple[Any, Any]:
    """Where in a stage the lane reads its weights, and its tokens."""
    return decoder(config).find_offsets(config, warp), 0 if config.uses_wgmma else warp_mma.find_offset()


def multiply_step(config: StreamConfig, acc: cute.Tensor, turn: Int32, k_left: Int32, offsets: tuple) -> None:
    """Each line of K is decoded while the MMAs of the one before it run."""
    ring = layout.ring(config)
    ring.wait_full(turn)
    loaded = decoder(config).read(config, layout.stage(config, turn), k_left, offsets[0])
    for line, rows in enumerate(decoder(config).decode(config, loaded)):
        tokens = token_line(config, turn, line) + offsets[1]
        multiplier(config).multiply_registers(config.operand, acc, rows, tokens)
        multiplier(config).wait(1)
        if config.uses_wgmma and line == 0:  # so the last MMAs of the crew's previous stage are done
            previous = turn - config.crews
            barriers.arrive(ring.empty(previous), when=(cute.arch.lane_idx() == 0) & (previous >= 0))
    if not config.uses_wgmma:
        barriers.arrive(ring.empty(turn), when=None if config.all_lanes_arrive else cute.arch.lane_idx() == 0)
