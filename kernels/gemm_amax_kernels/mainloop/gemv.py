"""A warp's slice of K, from global memory through registers into `mma.sync`.

Lane t of a quad takes the t-th 32 elements of a k-tile, as in the narrow loop. It reads the same 32 values of
its token, so A is used where it lies.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, warp_mma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.gemv import GemvConfig
from gemm_amax_kernels.config.weights import TILE_K
from gemm_amax_kernels.formats import fp8_block, order
from gemm_amax_kernels.formats.interface import Decoding
from gemm_amax_kernels.formats.order import LANE_K
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.scheduler.sliced_k import Slice, column_of

Tokens = list[list[list[Uint32]]]  # the lane's four chunks, for each 8 tokens


class Places(NamedTuple):
    """Where the lane's part of the first k-tile lies, in each of its rows of A and of B."""

    tokens: list[Int64]
    weights: list[tuple]


def locate(config: GemvConfig, a: Matrix, b: Matrix, sizes: Sizes, own: Slice) -> Places:
    """Rows that do not exist are taken for the last that does. Their sums are not stored."""
    tile, quad = own.tile, cute.arch.lane_idx() >> 2
    last = cutlass.max(tile.m_end - tile.m, 1) - 1
    rows = [own.a_row + cutlass.min(quad + later, last) for later in range(0, config.tile_tokens, 8)]
    tokens = [memory.line_address(a.elements, a.layout.strides, row, tile.batch) for row in rows]
    columns = [column_of(tile.column + later) + quad for later in range(0, config.tile_weights, 8)]
    weights = [
        format_of(config.weights).locate(b, sizes, tile.n + cutlass.min(column, sizes.n - 1), tile.batch)
        for column in columns
    ]
    return Places([each + Int64(2 * _lane_k()) for each in tokens], weights)


def _lane_k() -> Int32:
    return (cute.arch.lane_idx() & 3) * LANE_K


def _exists(k_tile: Int32, own: Slice) -> Boolean:
    """Past K, all that a lane fetches is zeros."""
    return k_tile * TILE_K + _lane_k() < own.k


def fetch_weights(config: GemvConfig, places: Places, own: Slice, k_tile: Int32) -> list:
    return [format_of(config.weights).fetch(row, k_tile, _exists(k_tile, own)) for row in places.weights]


def fetch_tokens(places: Places, own: Slice, k_tile: Int32) -> Tokens:
    chunks, later = range(0, 2 * LANE_K, CHUNK_BYTES), Int64(k_tile * (2 * TILE_K))
    return [
        [memory.load("global", row + later + byte, CHUNK_BYTES, _exists(k_tile, own)) for byte in chunks]
        for row in places.tokens
    ]


@cute.jit
def multiply(
    config: Constexpr[GemvConfig], places: Places, own: Slice, slices: Int32, weights: list, tokens: Tokens
) -> list[cute.Tensor]:
    """From the first k-tile's operands to the sums of each 16 weights."""
    acc, k_tile = _zeros(config), own.tile.k_begin
    while k_tile * TILE_K < own.k:
        k_tile += slices
        if cutlass.const_expr(config.fetches_ahead):
            upcoming = fetch_weights(config, places, own, k_tile)
        if cutlass.const_expr(not config.weights.has_a_branch(config.operand)):
            _multiply_k_tile(config, acc, weights, tokens, Decoding.TOGETHER)
        elif format_of(config.weights).has_small_scales(weights):
            _multiply_k_tile(config, acc, weights, tokens, Decoding.SMALL_SCALES)
        else:
            _multiply_k_tile(config, acc, weights, tokens, Decoding.IN_HALVES)
        tokens = fetch_tokens(places, own, k_tile)
        weights = (
            upcoming
            if cutlass.const_expr(config.fetches_ahead)
            else fetch_weights(config, places, own, k_tile)
        )
    return acc


def _zeros(config: GemvConfig) -> list[cute.Tensor]:
    acc = [warp_mma.accumulators(config.tile_tokens) for _ in range(config.tile_weights // 16)]
    for each in acc:
        each.fill(0.0)
    return acc


def _multiply_k_tile(
    config: GemvConfig, acc: list[cute.Tensor], weights: list, chunks: Tokens, how: Decoding
) -> None:
    format, paired = format_of(config.weights), order.four_apart if config.weights.bits == 4 else list
    pairs = [[pair for chunk in each for pair in paired(chunk)] for each in chunks]

    def tokens(half: int) -> Callable[[int], list[Uint32]]:
        return lambda eight: pairs[eight][8 * half : 8 * half + 8]

    for sums, *rows in zip(acc, weights[0::2], weights[1::2], strict=True):
        partial = _zeros(config)[0] if config.weights.is_promoted else sums
        for half, fragment in enumerate(format.decode(rows, config.operand, how)):
            for eight in range(len(pairs)):
                warp_mma.add(config.operand, partial, eight, fragment, tokens(half)(eight))
        if config.weights.is_promoted:  # Past K, only the first lane of a quad has the scales.
            scales = [
                cute.arch.shuffle_sync(each, cute.arch.lane_idx() & ~3) for each in fp8_block.row_scales(rows)
            ]
            fp8_block.promote(sums, partial, scales)
        format.add_outliers(rows, config.operand, sums, tokens)
