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
from gemm_amax_kernels.config.narrow import CONSUMER_GROUP_WARPS, TILE_K, NarrowConfig
from gemm_amax_kernels.config.schedulers import GroupedWork, SplitKWork
from gemm_amax_kernels.formats.order import LANE_K
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.narrow import layout, reordering
from gemm_amax_kernels.passes import tokens as tokens_kernel
from gemm_amax_kernels.scheduler.grouped import dynamic, notes
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_FEW_TOKENS = 24  # Wider tiles are slower if their weights leave L2 first: a fetch of fp4 serves two k-tiles.


class Sources(NamedTuple):
    token_map: TensorMap | None
    weight_maps: tuple[TensorMap, TensorMap]
    a: Matrix
    b: Matrix
    sizes: Sizes


def _follows_a_pass(config: NarrowConfig) -> bool:
    """Whether A is the matrix that a pass has made, and not the caller's."""
    return not config.helper_warps and config.token_lines > 1


def register_budget(config: NarrowConfig) -> dict[str, tuple]:
    """Two consumer groups would take all of an SM's registers, and then could not start beside the pass."""
    guests = tokens_kernel.THREADS if _follows_a_pass(config) and config.consumer_groups == 2 else 0
    return {} if config.is_grouped else {"max_number_threads": (config.threads + guests, 1, 1)}


def describe(
    config: NarrowConfig, a: Matrix, b: Matrix, sizes: Sizes, work: SplitKWork | GroupedWork
) -> tuple:
    """The maps of the tokens, the weights and their scales."""
    of_b = sizes.as_one_matrix() if config.is_grouped and not config.weights.is_transposed else sizes
    if isinstance(work, GroupedWork):
        sizes, line_bytes = sizes.as_one_matrix(), work.token_bytes
    else:
        k = ceil_div(sizes.k, TILE_K) * TILE_K if _follows_a_pass(config) else sizes.k
        line_bytes = config.operand.bits // 8 * k
    extents = (line_bytes, sizes.m, sizes.l)
    tokens = (
        None
        if config.has_own_table
        else tma.describe(a.elements, extents, a.layout.strides, config.box_tokens)
    )
    return tokens, *format_of(config.weights).tensor_maps(b, of_b, config.is_streamed)


def init(config: NarrowConfig) -> None:
    """The producer fills a stage, and so does every lane of a helper warp.

    Where helpers store the tokens, every lane frees a stage too, or racecheck does not see the order.
    """
    layout.pipeline(config).init(
        1 + 32 * bool(config.helper_warps), CONSUMER_GROUP_WARPS * (32 if config.has_own_table else 1)
    )
    for state in range(config.landings):
        barriers.init(layout.landings(config).full(state), 1)


@cute.jit
def load_tile(config: Constexpr[NarrowConfig], sources: Sources, tile: WorkTile, first_state: Int32) -> None:
    if cutlass.const_expr(not config.is_grouped):
        cute.arch.griddepcontrol_wait()
    for state in cutlass.range(first_state, first_state + tile.k_tiles, unroll=1):
        _load_stage(config, sources, tile, state - first_state, state)


def _has_whole_fetches(config: NarrowConfig, b: Matrix) -> Boolean:
    """If not, some of L2's fetches hold the end of one row of weights and the start of the next."""
    return b.layout.strides.line & (config.fetch_bytes - 1) == 0


def _k_tile_at(config: NarrowConfig, b: Matrix, tile: WorkTile, nth: Int32) -> Int32:
    """The order along K, which only the producers know.

    With two CTAs to an SM, a fetch that two rows share would be evicted between a tile's first k-tile and its
    last. So the exact loop then takes them from both ends in turn, which gains 4 to 6% for MXFP4 on an H100.
    The fast loop runs paired instead, and the promoted and the transposed one have to know the order.
    """
    if (
        config.ctas_per_sm == 1
        or config.is_fast
        or config.weights.is_promoted
        or config.weights.is_transposed
    ):
        return tile.k_begin + nth
    from_both_ends = ptx.select(nth & 1 == 0, nth >> 1, tile.k_tiles - 1 - (nth >> 1))
    return ptx.select(_has_whole_fetches(config, b), nth, from_both_ends)


def _load_stage(config: NarrowConfig, sources: Sources, tile: WorkTile, nth: Int32, state: Int32) -> None:
    k_tile = _k_tile_at(config, sources.b, tile, nth)
    layout.pipeline(config).wait_empty(state)
    if config.is_fast:
        return _load_folded(config, sources, tile, k_tile, state)
    _load_weights(config, sources, tile, k_tile, state, 0 if config.in_place else config.token_bytes)
    if sources.token_map is None:
        return None
    landed = (layout.landings if config.in_place else layout.pipeline)(config).full(state)
    if config.in_place:
        barriers.arrive_expecting(landed, config.token_bytes)
    for line in range(config.token_lines):
        at = ((k_tile * config.token_lines + line) * LINE_BYTES, tile.m, tile.batch)
        copy = tma.load_locally if config.portable else tma.load
        copy(sources.token_map, at, layout.token_line(config, state, line), landed)
    return None


def _load_folded(config: NarrowConfig, sources: Sources, tile: WorkTile, k_tile: Int32, state: Int32) -> None:
    """Of the group's remaining tokens, only the boxes that the tile's width reaches.

    A group's last tile lets its weights leave L2 first, if it is narrow and no two rows share a fetch. On an
    H200 that gains 3 to 7% for MXFP8.
    """
    tokens, box_bytes = tile.m_end - tile.m, config.box_tokens * LINE_BYTES
    boxes = ceil_div(cutlass.min(tokens, config.tile_tokens), config.box_tokens)
    is_soon_done = (tokens <= _FEW_TOKENS) & _has_whole_fetches(config, sources.b)
    policy = ptx.select(is_soon_done, tma.evict_first(), tma.evict_normal())
    _load_weights(config, sources, tile, k_tile, state, boxes * box_bytes, policy)
    for box in range(config.tile_tokens // config.box_tokens):
        at = (k_tile * LINE_BYTES, tile.m + box * config.box_tokens, 0)
        target = layout.stage(config, state).tokens + box * box_bytes
        tma.load_locally(sources.token_map, at, target, layout.pipeline(config).full(state), when=box < boxes)


def _load_weights(
    config: NarrowConfig,
    sources: Sources,
    tile: WorkTile,
    k_tile: Int32,
    state: Int32,
    more: int,
    policy: Int64 | None = None,
) -> None:
    """The stage is full when they have come, and `more` bytes. A portable copy takes no `policy` for L2."""
    format, full = format_of(config.weights), layout.pipeline(config).full(state)
    weight_bytes = config.weight_bytes + (0 if config.weights.gathers_scales else config.weights.scale_bytes)
    targets = [layout.stage(config, state, nth)[1:] for nth in range(config.weight_tiles)]
    barriers.arrive_expecting(full, config.weight_tiles * weight_bytes + more)
    for nth, places in enumerate(targets):
        boxes = format.boxes(layout.nth_tile(tile, nth), k_tile, sources.sizes)
        for source, at, target in zip(sources.weight_maps, boxes, places, strict=False):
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
    for state in cutlass.range(tile.k_tiles, unroll=1):
        layout.pipeline(config).wait_empty(state)
        gather.copy(layout.stage(config, state).scales, (tile.k_begin + state) * TILE_K)
        ptx.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", layout.pipeline(config).full(state))


@cute.jit
def _load_tokens(config: Constexpr[NarrowConfig], sources: Sources, sizes: Sizes, member: Int32) -> None:
    """The warps take the k-tiles in turn. Each loads its tokens before it waits for their stage."""
    first_state, index, warps = Int32(0), Int32(0), config.reordering_warps
    while notes.has_tile(config, index):
        tile = notes.take(config, index)
        for nth in cutlass.range((member - first_state) & (warps - 1), tile.k_tiles, warps, unroll=1):
            _pass_on(
                config, sources.a, tile, _k_tile_at(config, sources.b, tile, nth), first_state + nth, sizes
            )
        first_state, index = first_state + tile.k_tiles, index + 1


def _pass_on(
    config: NarrowConfig, a: Matrix, tile: WorkTile, k_tile: Int32, state: Int32, sizes: Sizes
) -> None:
    """Past the group's end and past K, the tokens are zeros."""
    token, chunk = reordering.own_token_and_chunk()
    row = tile.m + token
    start = a.elements + Int64(row) * a.layout.strides.line + chunk * CHUNK_BYTES
    runs = [
        memory.load("global", start + 2 * Int64(k), CHUNK_BYTES, when=(row < tile.m_end) & (k < sizes.k))
        for k in (k_tile * TILE_K + later for later in range(0, TILE_K, LANE_K))
    ]
    layout.pipeline(config).wait_empty(state)
    reordering.write(config, layout.stage(config, state).tokens, runs)
    barriers.arrive(layout.pipeline(config).full(state))
