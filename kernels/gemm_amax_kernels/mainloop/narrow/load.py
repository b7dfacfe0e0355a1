"""Filling the narrow kernel's stages: one thread by TMA, and helper warps with what TMA cannot bring."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64

from gemm_amax_kernels.arch import barriers, memory, ptx, tma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import CREW_WARPS, STEP_K, NarrowConfig
from gemm_amax_kernels.config.schedulers import GroupedWork, SplitKWork
from gemm_amax_kernels.formats.order import LANE_K
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.narrow import layout, reordering
from gemm_amax_kernels.passes import tokens as tokens_kernel
from gemm_amax_kernels.scheduler.grouped import dynamic, notes
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_WARM_STEPS = 2  # more would hold up the loads behind them
_FEW_TOKENS = 24  # Wider tiles are slower if their weights leave L2 first: a fetch of fp4 serves two steps.


class Sources(NamedTuple):
    token_map: TensorMap | None
    weight_maps: tuple[TensorMap, TensorMap]
    a: Matrix
    b: Matrix


def _follows_a_pass(config: NarrowConfig) -> bool:
    """Whether A is the matrix that a pass has made, and not the caller's."""
    return not config.helper_warps


def register_budget(config: NarrowConfig) -> dict[str, tuple]:
    """Two crews would take all of an SM's registers, and then could not start beside the pass."""
    guests = tokens_kernel.THREADS if _follows_a_pass(config) and config.crews == 2 else 0
    return {} if config.is_grouped else {"max_number_threads": (config.threads + guests, 1, 1)}


def describe(
    config: NarrowConfig, a: Matrix, b: Matrix, sizes: Sizes, work: SplitKWork | GroupedWork
) -> tuple:
    """The maps of the tokens, the weights and their scales."""
    if isinstance(work, GroupedWork):
        sizes, line_bytes = sizes.as_one_matrix(), work.token_bytes
    else:
        line_bytes = 2 * (ceil_div(sizes.k, STEP_K) * STEP_K if _follows_a_pass(config) else sizes.k)
    extents = (line_bytes, sizes.m * work.parts, sizes.l)
    tokens = (
        None
        if config.has_own_table
        else tma.describe(a.elements, extents, a.layout.strides, config.box_tokens)
    )
    return tokens, *format_of(config.weights).tensor_maps(b, sizes, config.is_streamed)


def init(config: NarrowConfig) -> None:
    """The loader fills a stage, and so does every lane of a helper warp.

    Where helpers store the tokens, every lane frees a stage too, or racecheck does not see the order.
    """
    layout.ring(config).init(
        1 + 32 * bool(config.helper_warps), CREW_WARPS * (32 if config.has_own_table else 1)
    )
    for turn in range(config.landings):
        barriers.init(layout.landings(config).full(turn), 1)


@cute.jit
def load_tile(config: Constexpr[NarrowConfig], sources: Sources, tile: WorkTile, first_turn: Int32) -> None:
    """Under split-K it starts while the kernel before still runs, and brings its first weights into L2."""
    if cutlass.const_expr(not config.is_grouped):
        for nth in cutlass.range(cutlass.min(_WARM_STEPS, tile.k_tiles), unroll=1):
            _warm(config, sources, tile, tile.k_begin + nth)
        cute.arch.griddepcontrol_wait()
    for turn in cutlass.range(first_turn, first_turn + tile.k_tiles, unroll=1):
        _load_stage(config, sources, tile, turn - first_turn, turn)


def _warm(config: NarrowConfig, sources: Sources, tile: WorkTile, step: Int32) -> None:
    boxes = format_of(config.weights).boxes(tile.n, step, tile.batch)
    for source, at in zip(sources.weight_maps, boxes, strict=False):
        tma.warm(source, at)


def _has_whole_fetches(config: NarrowConfig, b: Matrix) -> Boolean:
    """If not, some of L2's fetches hold the end of one row of weights and the start of the next."""
    return b.layout.strides.line & (config.fetch_bytes - 1) == 0


def _step_at(config: NarrowConfig, b: Matrix, tile: WorkTile, nth: Int32) -> Int32:
    """The order along K, which only the producers know.

    A fetch that two rows share would be evicted between a grouped tile's first step and its last. So then the
    steps come from both ends in turn.
    """
    if not config.is_grouped:
        return tile.k_begin + nth
    from_both_ends = ptx.select(nth & 1 == 0, nth >> 1, tile.k_tiles - 1 - (nth >> 1))
    return ptx.select(_has_whole_fetches(config, b), nth, from_both_ends)


def _load_stage(config: NarrowConfig, sources: Sources, tile: WorkTile, nth: Int32, turn: Int32) -> None:
    step = _step_at(config, sources.b, tile, nth)
    layout.ring(config).wait_empty(turn)
    if config.is_fast:
        return _load_folded(config, sources, tile, step, turn)
    _load_weights(config, sources, tile, step, turn, 0 if config.in_place else config.token_bytes)
    if sources.token_map is None:
        return None
    landed = (layout.landings if config.in_place else layout.ring)(config).full(turn)
    if config.in_place:
        barriers.arrive_expecting(landed, config.token_bytes)
    for line in range(layout.LINES_PER_STEP):
        at = ((step * layout.LINES_PER_STEP + line) * LINE_BYTES, tile.m, tile.batch)
        copy = tma.load_locally if config.portable else tma.load
        copy(sources.token_map, at, layout.token_line(config, turn, line), landed)
    return None


def _load_folded(config: NarrowConfig, sources: Sources, tile: WorkTile, step: Int32, turn: Int32) -> None:
    """Of the group's remaining tokens, only the boxes that the tile's width reaches.

    A group's last tile lets its weights leave L2 first, if it is narrow and no two rows share a fetch.
    """
    tokens, box_bytes = tile.m_end - tile.m, config.box_tokens * LINE_BYTES
    boxes = ceil_div(cutlass.min(tokens, config.tile_tokens), config.box_tokens)
    is_soon_done = (tokens <= _FEW_TOKENS) & _has_whole_fetches(config, sources.b)
    policy = ptx.select(is_soon_done, tma.evict_first(), tma.evict_normal())
    _load_weights(config, sources, tile, step, turn, boxes * box_bytes, policy)
    for box in range(config.tile_tokens // config.box_tokens):
        at = (step * LINE_BYTES, tile.m + box * config.box_tokens, 0)
        target = layout.stage(config, turn).tokens + box * box_bytes
        tma.load_locally(sources.token_map, at, target, layout.ring(config).full(turn), when=box < boxes)


def _load_weights(
    config: NarrowConfig,
    sources: Sources,
    tile: WorkTile,
    step: Int32,
    turn: Int32,
    more: int,
    policy: Int64 | None = None,
) -> None:
    """The stage is full when they have come, and `more` bytes. A portable copy takes no `policy` for L2."""
    stage, full = layout.stage(config, turn), layout.ring(config).full(turn)
    weight_bytes = config.weight_bytes + (0 if config.weights.gathers_scales else config.weights.scale_bytes)
    barriers.arrive_expecting(full, weight_bytes + more)
    boxes = format_of(config.weights).boxes(tile.n, step, tile.batch)
    for source, at, target in zip(sources.weight_maps, boxes, (stage.weights, stage.scales), strict=False):
        if config.portable:
            tma.load_locally(source, at, target, full)
        else:
            tma.load(source, at, target, full, policy=policy)


def help(
    config: NarrowConfig,
    tiles: WorkTile | dynamic.Tiles,
    sources: Sources,
    sizes: Sizes,
    work: SplitKWork | GroupedWork,
    member: Int32,
) -> None:
    """A helper warp's whole job."""
    if config.has_own_table:
        dynamic.wait_and_let_start()
        _load_tokens(config, sources, sizes, member)
    elif config.in_place:
        reordering.reorder_tile(config, tiles, member)
    elif config.weights.gathers_scales:
        _gather_scales(config, sources.b, sizes, work, tiles)


@cute.jit
def _gather_scales(
    config: Constexpr[NarrowConfig], b: Matrix, sizes: Sizes, work: SplitKWork, tile: WorkTile
) -> None:
    gather = format_of(config.weights).scale_gather(b, sizes, work.group, tile.n)
    cute.arch.griddepcontrol_wait()
    for turn in cutlass.range(tile.k_tiles, unroll=1):
        layout.ring(config).wait_empty(turn)
        gather.copy(layout.stage(config, turn).scales, (tile.k_begin + turn) * STEP_K)
        ptx.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", layout.ring(config).full(turn))


@cute.jit
def _load_tokens(config: Constexpr[NarrowConfig], sources: Sources, sizes: Sizes, member: Int32) -> None:
    """The warps take the steps in turn. Each has its tokens in registers before it waits for their stage."""
    first_turn, index, warps = Int32(0), Int32(0), config.reordering_warps
    while notes.has_tile(config, index):
        tile = notes.take(config, index)
        for nth in cutlass.range((member - first_turn) & (warps - 1), tile.k_tiles, warps, unroll=1):
            _pass_on(config, sources.a, tile, _step_at(config, sources.b, tile, nth), first_turn + nth, sizes)
        first_turn, index = first_turn + tile.k_tiles, index + 1


def _pass_on(config: NarrowConfig, a: Matrix, tile: WorkTile, step: Int32, turn: Int32, sizes: Sizes) -> None:
    """Past the group's end and past K, the tokens are zeros."""
    token, chunk = reordering.own_token_and_chunk()
    row = tile.m + token
    start = a.elements + Int64(row) * a.layout.strides.line + chunk * CHUNK_BYTES
    runs = [
        memory.load("global", start + 2 * Int64(k), CHUNK_BYTES, when=(row < tile.m_end) & (k < sizes.k))
        for k in (step * STEP_K + later for later in range(0, STEP_K, LANE_K))
    ]
    layout.ring(config).wait_empty(turn)
    reordering.write(config, layout.stage(config, turn).tokens, runs)
    barriers.arrive(layout.ring(config).full(turn))
