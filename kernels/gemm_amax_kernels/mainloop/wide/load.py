"""The producer: one thread that keeps the wide kernel's pipeline full."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.arch import barriers, ptx, tma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, ceil_div
from gemm_amax_kernels.config.wide import TILE_WEIGHTS, WideConfig
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_BOTH_CTAS = 0b11


class Maps(NamedTuple):
    tokens: TensorMap
    weights: TensorMap
    scales: TensorMap
    sizes: Sizes


def describe(config: WideConfig, a: Matrix, b: Matrix, sizes: Sizes, token_bytes: Int32) -> tuple:
    """The maps of the tokens, the weights and their scales."""
    whole = sizes.as_one_matrix() if config.is_grouped else sizes
    tokens = tma.describe(a.elements, (token_bytes, whole.m, whole.l), a.layout.strides, config.box_tokens)
    if config.weights.is_transposed:
        return tokens, *layout.transposed(config).tensor_maps(b, sizes, True, config.stage_k)
    extents = (Int64(whole.k) * config.weights.element.bits // 8, whole.n, whole.l)
    return (
        tokens,
        tma.describe(b.elements, extents, b.layout.strides, TILE_WEIGHTS, config.weight_line_bytes, True),
        tma.describe_scales(b.scales, config.weights.blocking, whole.n, whole, config.scale_bytes),
    )


def width_of(config: WideConfig, tile: WorkTile) -> Int32:
    """The least of the main loop's widths that holds a grouped tile's tokens."""
    width = Int32(config.tile_tokens)
    for narrower in config.widths[-2::-1]:
        width = ptx.select(tile.m_end - tile.m <= narrower, Int32(narrower), width)
    return width


@cute.jit
def load_shared_tile(config: Constexpr[WideConfig], maps: Maps, tile: WorkTile, state: Int32) -> Int32:
    """Each CTA of the cluster loads half of the tokens, for both. Returns the state after the tile."""
    first, end = tile.k_begin * config.stages_per_k_tile, tile.k_end * config.stages_per_k_tile
    cute.arch.griddepcontrol_wait()  # as late as can be. After the first time it is free.
    for line in cutlass.range(first, end, unroll=1):
        stage, full = _start_stage(config, maps, tile, line, state, config.stage_bytes)
        half = cute.arch.block_idx_in_cluster() * config.box_tokens
        at = (line * LINE_BYTES, tile.m + half, tile.batch)
        tma.multicast(maps.tokens, at, stage.tokens + half * LINE_BYTES, full, _BOTH_CTAS)
        state += 1
    return state


@cute.jit
def load_own_tile(config: Constexpr[WideConfig], maps: Maps, tile: WorkTile, k_tiles: Int32) -> None:
    """After so many `k_tiles` of earlier tiles. Only the boxes of tokens that the tile's width reaches."""
    tokens = ceil_div(width_of(config, tile), config.box_tokens) * config.box_tokens
    for line in cutlass.range(tile.k_tiles * config.stages_per_k_tile, unroll=1):
        _load_own_stage(config, maps, tile, tokens, line, k_tiles * config.stages_per_k_tile + line)


def _load_own_stage(
    config: WideConfig, maps: Maps, tile: WorkTile, tokens: Int32, line: Int32, state: Int32
) -> None:
    size = config.stage_bytes - config.token_bytes + tokens * LINE_BYTES
    stage, full = _start_stage(config, maps, tile, line, state, size)
    for token in range(0, config.tile_tokens, config.box_tokens):
        at, when = (line * LINE_BYTES, tile.m + token, 0), token < tokens
        target = stage.tokens + token * LINE_BYTES
        tma.load_locally(maps.tokens, at, target, full, None if token < config.widths[0] else when)


def _start_stage(
    config: WideConfig, maps: Maps, tile: WorkTile, line: Int32, state: Int32, size: Int32 | int
) -> tuple[layout.Stage, Int32]:
    """It loads the elements and scales that meet the tokens' `line`-th 128 bytes. Returns the barrier too."""
    stage, full = layout.stage(config, state), layout.pipeline(config).full(state)
    layout.pipeline(config).wait_empty(state)
    has_weights = None
    if config.reordered:
        has_weights = line & 1 == 0
        size = ptx.select(has_weights, Int32(size), Int32(config.token_bytes))
    barriers.arrive_expecting(full, size)
    for source, at, target in zip(maps[1:3], _boxes(config, tile, line, maps.sizes), stage[1:], strict=True):
        tma.load_locally(source, at, target, full, has_weights)
    return stage, full


def _boxes(config: WideConfig, tile: WorkTile, line: Int32, sizes: Sizes) -> list[tuple]:
    """Where those elements are in their map, and their scales."""
    if config.reordered:
        return format_of(config.weights).boxes(tile, line >> 1, sizes)
    if config.weights.is_transposed:
        return layout.transposed(config).boxes(tile, line >> 1, sizes, half=line & 1)
    atom = line // (ATOM_BLOCKS * config.weights.blocking.size // config.stage_k)
    return [
        (line * config.weight_line_bytes, tile.n, tile.batch),
        (atom * (ATOM_BYTES // tma.RUN_UNIT), tile.n // ATOM_ROWS, tile.batch),
    ]
