"""From the sums of Cᵀ to C: factors, bias, activation or gate, amax, and a plain or a block-scaled output.

The terms are applied in registers. The values then pass through shared memory, a line for each token, and
come back with four neighbouring columns of C in each lane. Under a gate those are made of eight values, so a
warp takes two tokens at a time.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.common import affine, amax, convert, memory, scales
from gemm_amax_kernels.common.arguments import Affine, Sizes
from gemm_amax_kernels.common.formats import F32, MXFP8, NVFP4
from gemm_amax_kernels.ragged import activation as activations
from gemm_amax_kernels.ragged import output
from gemm_amax_kernels.ragged.config import LANE_COLUMNS, RaggedConfig, Target, Work
from gemm_amax_kernels.ragged.output import Finish, Spot
from gemm_amax_kernels.ragged.schedule import Tile
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.wide.epilogue import Fetched, apply_terms
from gemm_amax_kernels.streaming.config import CREW_WARPS, SUMS_PITCH

_MATH_BARRIER = 1
_LANE_BYTES = 4 * LANE_COLUMNS
Rows = tuple[Int32, Int32]  # of the tile: the thread's upper and lower one


def fetch(config: RaggedConfig, terms: Affine, tile: Tile, rows: Rows, sizes: Sizes, work: Work) -> Fetched:
    """Where there is no such expert, column or token, the terms are those of the nearest."""
    own = output.of_expert(terms, tile.expert, sizes.l, work.pitches)
    columns = [cutlass.max(tile.first_column + row, 0) for row in rows]
    tokens = [tile.first_line + first + cute.arch.lane_idx() for first in range(0, config.tile_tokens, 32)]
    return Fetched(
        [affine.fetch_terms(own, column, sizes.n, Int32(0)) for column in columns],
        [affine.fetch_row_scale(terms.a_rows, token, sizes.m, Int32(0)) for token in tokens],
    )


@cute.jit
def finish_tile(
    config: Constexpr[RaggedConfig],
    acc: cute.Tensor,
    rows: Rows,
    fetched: Fetched,
    finish: Finish,
    tile: Tile,
    sizes: Sizes,
    work: Work,
) -> None:
    apply_terms(config, acc, finish.terms, fetched)
    lines, largest = cutlass.min(config.tile_tokens, tile.end_line - tile.first_line), Float32(0)
    for first in cutlass.range(0, lines, config.sum_lines, unroll=1):
        _sync_math_warps()  # with the readers of the lines before
        for candidate in cutlass.range_constexpr(0, config.tile_tokens, config.sum_lines):
            if first == candidate:
                _leave_lines(config, acc, rows, candidate)
        _sync_math_warps()
        count = cutlass.min(config.sum_lines, lines - first)
        largest = amax.of([largest, _store_lines(config, finish, tile, first, count, sizes, work)])
    amax.publish_prepared(largest, finish.target.amax)


def _sync_math_warps() -> None:
    cute.arch.barrier(barrier_id=_MATH_BARRIER, number_of_threads=32 * CREW_WARPS)


def _line(config: RaggedConfig, line: Int32) -> Int32:
    return memory.shared_base() + config.sums_offset + line * SUMS_PITCH


def _leave_lines(config: RaggedConfig, acc: cute.Tensor, rows: Rows, first: int) -> None:
    start = _line(config, wgmma.first_of_thread()[1])
    for index in range(cute.size(acc)):
        lower, line = wgmma.offset(index)
        if first <= line < first + config.sum_lines:
            address = start + 4 * rows[lower // 8] + (line - first) * SUMS_PITCH
            memory.store("shared", address, [acc[index].bitcast(Uint32)], 4)


@cute.jit
def _store_lines(
    config: Constexpr[RaggedConfig],
    finish: Finish,
    tile: Tile,
    first: Int32,
    count: Int32,
    sizes: Sizes,
    work: Work,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    gated, lane, largest = finish.activation.is_gated, cute.arch.lane_idx(), Float32(0)
    offset, later = (lane * LANE_COLUMNS << gated) & 127, (lane >> 4) * gated * work.parts
    column, at_once = tile.first_column + offset, work.parts << gated
    whole = output.global_scale(finish.target)
    for start in cutlass.range(
        (cute.arch.thread_idx()[0] >> 5) * at_once, count, CREW_WARPS * at_once, unroll=1
    ):
        line = start + later
        is_inside = (line < count) & (column >= 0) & (column < sizes.n)
        address = _line(config, line) + 4 * offset
        words = memory.load("shared", address, _LANE_BYTES)
        words += memory.load("shared", address + _LANE_BYTES, _LANE_BYTES, when=gated != 0)
        values = activations.apply(convert.widen(words, F32), finish.activation)
        values = [cutlass.select_(is_inside & (tile.steps > 0), value, Float32(0)) for value in values]
        top = amax.of(values)
        largest = amax.of([largest, top])
        spot = Spot((tile.first_line + first + line) >> (work.parts - 1), column >> gated, is_inside)
        if finish.target.scales != 0:
            values = _scaled(values, top, whole, finish.target, spot, sizes.m, sizes.n >> gated)
        output.store(values, finish.target, spot)
    return largest


def _across(top: Float32, distance: int) -> Float32:
    return amax.of([top, cute.arch.shuffle_sync_bfly(top, distance)])


@cute.jit
def _scaled(
    values: list[Float32],
    top: Float32,
    whole: Float32,
    target: Target,
    spot: Spot,
    rows: Int32,
    columns: Int32,
) -> list[Float32]:
    """Store the scale of the block that four or eight lanes hold, and divide the values by it."""
    top, byte, factor, bits = _across(_across(top, 1), 2), Uint32(0), Float32(1), Int32(0)
    if target.bound != 0:
        byte, factor = scales.two_level(top, whole)
        bits = Int32(NVFP4.size.bit_length() - 1)
    else:
        byte, factor = scales.power_of_two(_across(top, 4), target.rule)
        bits = Int32(MXFP8.size.bit_length() - 1)
    block = spot.column >> bits
    address = memory.scale_address(target.scales, rows, columns >> bits, spot.token, block, Int32(0))
    memory.store("global", address, [byte], 1, when=spot.is_inside & (block << bits == spot.column))
    return [convert.multiply(value, factor) for value in values]
