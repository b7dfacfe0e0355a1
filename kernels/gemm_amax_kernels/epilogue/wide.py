"""From the sums of Cᵀ to C and amax.

For each of its tokens a thread has two neighbouring columns of C. A warpgroup's 64 columns of a 16-bit C
are one line, so it lays them out in shared memory, and TMA stores them during the next main loop. Other
types go straight to global memory.
"""

from typing import NamedTuple, Protocol, cast

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import convert, memory, ptx, tma, wgmma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes, Strides, Target
from gemm_amax_kernels.config.formats import E2M1, OUTPUTS, Number, ceil_div
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.epilogue import affine, amax, staging
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_FIRST_BARRIER = 1  # one for each warpgroup. Barrier 0 is the whole CTA's.


class Fetched(NamedTuple):
    """The terms of the thread's upper and lower row, and the scales of every 32nd token from its lane on."""

    columns: list[affine.ColumnTerms]
    tokens: list[Float32]


class WideEpilogue(Protocol):
    """This module, or `pairs`."""

    def describe(self, config: WideConfig, target: Target, sizes: Sizes) -> list[TensorMap | None]:
        """C's maps, without and with a gate."""

    def prefetch(self, config: WideConfig, terms: Affine, sizes: Sizes, tile: WorkTile) -> Fetched | None:
        """Loads that can fly while partial sums are added."""

    def store(
        self,
        config: WideConfig,
        acc: cute.Tensor,
        fetched: Fetched | None,
        finish: Finish,
        c_maps: tuple,
        tile: WorkTile,
        sizes: Sizes,
    ) -> None: ...


def describe(config: WideConfig, target: Target, sizes: Sizes) -> list[TensorMap | None]:
    """As if it had 16 bits. If not, the map is never used."""
    extents = (2 * Int64(sizes.n), sizes.m, sizes.l)
    return [tma.describe(target.c, extents, target.strides, config.tile_tokens), None]


def prefetch(config: WideConfig, terms: Affine, sizes: Sizes, tile: WorkTile) -> Fetched:
    columns = [tile.n + row for row in layout.thread_rows(config)]
    tokens = [tile.m + 32 * index + cute.arch.lane_idx() for index in range(ceil_div(config.tile_tokens, 32))]
    return Fetched(
        [affine.fetch_terms(terms, column, sizes.n, tile.batch) for column in columns],
        [affine.fetch_row_scale(terms.a_rows, token, sizes.m, tile.batch) for token in tokens],
    )


def thread_tokens(acc: cute.Tensor) -> list[tuple[int, int, int]]:
    """Each of the thread's tokens, relative to its first, and the accumulators of its upper and lower row."""
    return [(wgmma.offset(index)[1], index, index + 2) for index in range(cute.size(acc)) if index % 4 < 2]


@cute.jit
def apply_terms(config: Constexpr[WideConfig], acc: cute.Tensor, terms: Affine, fetched: Fetched) -> None:
    """Any gain goes with the tokens' scales."""
    if terms.a_rows != 0:
        _scale_tokens(acc, [scale * 2.0**config.gain for scale in fetched.tokens])
    elif cutlass.const_expr(config.gain):
        acc.store(acc.load() * 2.0**config.gain)
    if terms.active:
        scale_columns(acc, fetched.columns)


def _scale_tokens(acc: cute.Tensor, scales: list[Float32]) -> None:
    for token, *indices in thread_tokens(acc):
        scale = cute.arch.shuffle_sync(scales[token // 32], token % 32 + wgmma.first_of_thread()[1])
        for index in indices:
            acc[index] *= scale


def scale_columns(acc: cute.Tensor, columns: list[affine.ColumnTerms]) -> None:
    for _, *indices in thread_tokens(acc):
        for index, terms in zip(indices, columns, strict=True):
            acc[index] = affine.apply(acc[index], terms)


@cute.jit
def store(
    config: Constexpr[WideConfig],
    acc: cute.Tensor,
    fetched: Fetched | None,
    finish: Finish,
    c_maps: tuple,
    tile: WorkTile,
    sizes: Sizes,
) -> None:
    apply_terms(config, acc, finish.terms, cast(Fetched, fetched))
    target = finish.target
    for index in cutlass.range_constexpr(OUTPUTS.index(E2M1)):
        if target.output == index:
            if cutlass.const_expr(OUTPUTS[index].bits == 16):
                _store_staged(config, OUTPUTS[index], acc, c_maps[0], tile)
            else:
                _store_directly(config, OUTPUTS[index], acc, target.c, target.strides, sizes, tile)
    if target.amax != 0:
        amax.publish_prepared(_largest(config, acc, sizes, tile), target.amax)


def sync_warpgroup() -> None:
    cute.arch.barrier(barrier_id=_FIRST_BARRIER + (cute.arch.thread_idx()[0] >> 7), number_of_threads=128)


def _store_staged(
    config: WideConfig, output: Number, acc: cute.Tensor, c_map: TensorMap, tile: WorkTile
) -> None:
    warpgroup, thread = cute.arch.thread_idx()[0] >> 7, cute.arch.thread_idx()[0] & 127
    buffer = layout.staging(config) + warpgroup * config.token_bytes
    first, byte = wgmma.first_of_thread()[1], 4 * layout.own_pair(config)
    in_order = ptx.select(layout.is_swapped(config), Int32(0x1032), Int32(0x3210))
    staging.drain()
    sync_warpgroup()
    for token, *indices in thread_tokens(acc):
        (pair,) = convert.narrow([acc[index] for index in indices], output)
        address = buffer + memory.swizzled(first + token % 8, byte) + (token - token % 8) * LINE_BYTES
        memory.store("shared", address, [convert.permute(pair, pair, in_order)], 4)
    ptx.emit("fence.proxy.async.shared::cta;")
    sync_warpgroup()
    at = (2 * tile.n + warpgroup * LINE_BYTES, tile.m, tile.batch)
    tma.store(c_map, at, buffer, when=thread == 0)


def _store_directly(
    config: WideConfig,
    output: Number,
    acc: cute.Tensor,
    c: Int64,
    strides: Strides,
    sizes: Sizes,
    tile: WorkTile,
) -> None:
    """A second column that lies past N goes into the padding of C's row."""
    first, column = tile.m + wgmma.first_of_thread()[1], tile.n + layout.first_weight(config)
    tokens_left, size = ptx.select(column < sizes.n, tile.m_end - first, Int32(0)), output.bits // 4
    start = memory.line_address(c, strides, first, tile.batch) + Int64(column >> 1) * size
    for token, upper, lower in thread_tokens(acc):
        pair = [
            ptx.select(layout.is_swapped(config), acc[one], acc[other])
            for one, other in ((lower, upper), (upper, lower))
        ]
        memory.store(
            "global",
            start + token * strides.line,
            convert.narrow(pair, output),
            size,
            when=token < tokens_left,
        )


def _largest(config: WideConfig, acc: cute.Tensor, sizes: Sizes, tile: WorkTile) -> Float32:
    """What lies outside C holds products of padding, which may be NaN."""
    tokens_left, tops = tile.m_end - tile.m - wgmma.first_of_thread()[1], []
    for side, row in enumerate(layout.thread_rows(config)):
        top = amax.of(
            [ptx.select(token < tokens_left, acc[at[side]], Float32(0)) for token, *at in thread_tokens(acc)]
        )
        tops.append(ptx.select(tile.n + row < sizes.n, top, Float32(0)))
    return amax.of(tops)
