"""Add up the slices of K that a CTA's warps have, and write C and amax.

Each warp leaves its sums in shared memory, in squares of 8 tokens × 8 columns. The warps then share the
squares out, and a lane adds two columns of one token in the order of the warps.
"""

from typing import cast

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, warp_mma, wgmma
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes, Target
from gemm_amax_kernels.config.formats import BF16, E2M1, F32, OUTPUTS, TERM_BYTES
from gemm_amax_kernels.config.gemv import GemvConfig
from gemm_amax_kernels.config.schedulers import ChosenWork, SlicedKWork
from gemm_amax_kernels.epilogue import activation, affine, amax, output
from gemm_amax_kernels.scheduler.sliced_k import Slice, Work, column_of, count_addends
from gemm_amax_kernels.scheduler.static import divide
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_SQUARE_BYTES = 4 * 8 * 8


def _warp(work: Work) -> Int32:
    _, own_slice, addend = cute.arch.thread_idx()
    return cute.arch.make_warp_uniform(own_slice + addend * work.slices)


def _region(config: GemvConfig, warp: Int32) -> Int32:
    return memory.shared_base() + warp * config.warp_bytes


def _own_terms(terms: Affine, sizes: Sizes, tile: WorkTile, work: Work) -> Affine:
    return (
        terms if isinstance(work, SlicedKWork) else output.of_expert(terms, tile.group, sizes.l, work.pitches)
    )


@cute.jit
def fetch_terms(
    config: Constexpr[GemvConfig], terms: Affine, sizes: Sizes, own: Slice, work: Work
) -> list[Float32]:
    """The last slice, as the shortest, leaves the columns' terms. Returns the lane's tokens' scales."""
    tile, lane = own.tile, cute.arch.lane_idx()
    if tile.k_begin == work.slices - 1:
        scale, bias = Float32(1), Float32(0)
        if (terms.active != 0) & (own.k > 0):
            column = column_of(tile.column + lane)
            scale, bias = affine.fetch_terms(
                _own_terms(terms, sizes, tile, work), column, sizes.n, tile.batch
            )
        region = _region(config, _warp(work) - tile.k_begin)
        words = [scale.bitcast(Uint32), bias.bitcast(Uint32)]
        memory.store("shared", region + config.terms_offset + lane * TERM_BYTES, words, TERM_BYTES)
        if cutlass.const_expr(isinstance(work, ChosenWork)):
            memory.store(
                "shared", region + config.share_offset, [own.share.bitcast(Uint32)], 4, when=lane == 0
            )
    rows = [own.a_row + (lane >> 2) + later for later in range(0, config.tile_tokens, 8)]
    return [affine.fetch_row_scale(terms.a_rows, row, sizes.m, tile.batch) for row in rows]


def _leave(config: GemvConfig, acc: list[cute.Tensor], warp: Int32) -> None:
    """Square 2i + j of the tile has the j-th 8 tokens, if there are 16, and the i-th 8 columns."""
    column, token = wgmma.first_of_thread()
    start = _region(config, warp) + 4 * (8 * token + column)
    for sixteen, sums in enumerate(acc):
        for index in range(cute.size(sums)):
            lower, later = wgmma.offset(index)
            square = (2 * sixteen + lower // 8) * (config.tile_tokens // 8) + index // warp_mma.SUMS
            address = start + square * _SQUARE_BYTES + 32 * (later % 8)
            memory.store("shared", address, [sums[index].bitcast(Uint32)], 4)


@cute.jit
def store(
    config: Constexpr[GemvConfig],
    acc: list[cute.Tensor],
    row_scales: list[Float32],
    finish: Finish,
    sizes: Sizes,
    tile: WorkTile,
    work: Work,
) -> None:
    warp, eights = _warp(work), cutlass.const_expr(config.tile_tokens // 8)
    _leave(config, acc, warp)
    cute.arch.sync_threads()
    token, pair = wgmma.first_of_thread()
    squares, warps = eights * config.tile_weights // 8, work.slices * count_addends(work)
    square = warp
    while square < squares:
        columns, eight = divide(square, eights)
        place = 8 * columns + pair
        if cutlass.const_expr(isinstance(work, ChosenWork)):
            values = _weigh_choices(config, (square, place), cast(ChosenWork, work), finish.target.output)
        else:
            row_scale = ptx.select(eight == 0, row_scales[0], row_scales[-1])
            values = _add_slices(config, memory.shared_base(), square, place, row_scale, work.slices)
        row, column = tile.m + 8 * eight + token, column_of(tile.column + place)
        _finish(
            config,
            values,
            finish,
            sizes,
            output.Spot(row, column, (row < tile.m_end) & (column < sizes.n)),
            tile,
        )
        square += warps


@cute.jit
def _weigh_choices(
    config: Constexpr[GemvConfig], at: tuple, work: ChosenWork, output: Int32
) -> list[Float32]:
    """As `routing.combine` would, to which a bfloat16 layer's rows come rounded."""
    totals, is_rounded = [Float32(-0.0), Float32(-0.0)], (work.weights != 0) & (output == OUTPUTS.index(BF16))
    for addend in cutlass.range(work.addends, unroll=1):
        region = _region(config, addend * work.slices)
        share = memory.load("shared", region + config.share_offset, 4)[0].bitcast(Float32)
        values = _add_slices(config, region, *at, Float32(1), work.slices)
        rounded = convert.widen(convert.narrow(values, BF16), BF16)
        totals = [
            affine.apply(ptx.select(is_rounded, rounded[i], values[i]), (share, totals[i])) for i in (0, 1)
        ]
    return totals


@cute.jit
def _add_slices(
    config: Constexpr[GemvConfig],
    region: Int32,
    square: Int32,
    place: Int32,
    row_scale: Float32,
    slices: Int32,
) -> list[Float32]:
    """With their terms."""
    terms = affine.read_pair(region + config.terms_offset, place)
    sums, own = [Float32(0), Float32(0)], region + square * _SQUARE_BYTES + 8 * cute.arch.lane_idx()
    for first in cutlass.range(0, slices, 4, unroll=1):
        sums = _add_four(config, sums, own, first, slices)
    return [affine.apply(sums[i] * 2.0**config.gain * row_scale, terms[i]) for i in (0, 1)]


def _add_four(
    config: GemvConfig, sums: list[Float32], own: Int32, first: Int32, slices: Int32
) -> list[Float32]:
    for later in range(4):
        words = memory.load(
            "shared", own + (first + later) * config.warp_bytes, 8, when=first + later < slices
        )
        sums = [total + value for total, value in zip(sums, convert.widen(words, F32), strict=True)]
    return sums


@cute.jit
def _finish(
    config: Constexpr[GemvConfig],
    values: list[Float32],
    finish: Finish,
    sizes: Sizes,
    spot: output.Spot,
    tile: WorkTile,
) -> None:
    """A second column that lies past N goes into the padding of C's row."""
    target, is_gated = finish.target, Int32(0)
    if cutlass.const_expr(config.is_fused):
        is_gated = finish.activation.is_gated
        if finish.activation.function != 0:
            if is_gated:
                values = activation.gate(values, finish.activation) * 2
            else:
                values = activation.function(values, finish.activation)
    row = memory.line_address(target.c, target.strides, spot.token, tile.batch)
    _store(target, row, spot, values, is_gated != 0)
    if target.amax != 0:
        is_inside = (spot.is_inside, spot.is_inside & (spot.column + 1 < sizes.n))
        inside = [ptx.select(each, value, Float32(0)) for each, value in zip(is_inside, values, strict=True)]
        amax.publish_prepared(amax.of(inside), target.amax)


@cute.jit
def _store(target: Target, row: Int64, spot: output.Spot, values: list[Float32], is_gated: Boolean) -> None:
    for index in cutlass.range_constexpr(OUTPUTS.index(E2M1)):
        if target.output == index:
            words, size = convert.narrow(values, OUTPUTS[index]), OUTPUTS[index].bits // 8
            if is_gated:
                memory.store("global", row + Int64(spot.column >> 1) * size, words[:1], size, spot.is_inside)
            else:
                memory.store("global", row + Int64(spot.column) * size, words, 2 * size, spot.is_inside)
