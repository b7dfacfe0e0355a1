"""From an accumulator to C: factors, bias, activation or gate, amax, and a plain or a block-scaled output.

A thread owns one token, so a gate's pairs and a block's values all lie in its own registers. It finishes a
run of 32 columns of C at a time, from one chunk of the accumulator or under a gate from two. N is a multiple
of that span, so a run lies wholly in one expert. TMA could not stop at a group's end, so the threads store.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.common import affine, amax, convert, memory, scales
from gemm_amax_kernels.common.arguments import Affine, Sizes
from gemm_amax_kernels.common.formats import MXFP8, NVFP4
from gemm_amax_kernels.ragged import activation as activations
from gemm_amax_kernels.ragged import output
from gemm_amax_kernels.ragged.config import Pitches, Target
from gemm_amax_kernels.ragged.native.config import NativeConfig
from gemm_amax_kernels.ragged.native.walk import RaggedWalk
from gemm_amax_kernels.ragged.output import Finish, Spot
from gemm_amax_kernels.ragged.schedule import Tile
from gemm_amax_kernels.sm100 import cta, tcgen05
from gemm_amax_kernels.sm100.config import CHUNK_COLUMNS, WARP_ROWS
from gemm_amax_kernels.sm100.epilogue import finish_chunk, share_terms


@cute.jit
def store_tiles(
    config: Constexpr[NativeConfig],
    tmem: Int32,
    walk: RaggedWalk,
    finish: Finish,
    pitches: Pitches,
    warp: Int32,
) -> None:
    seat, sizes, whole = walk.seat(), walk.sizes, output.global_scale(finish.target)
    largest, tile_turn = Float32(0), Int32(0)
    first, end, stride = walk.patches()
    for patch in cutlass.range(first, end, stride, unroll=1):
        tile, _ = walk.find(config, seat, patch)
        if finish.terms.active:
            own = output.of_expert(finish.terms, tile.expert, sizes.l, pitches)
            share_terms(config, own, tile.first_column, sizes.n, Int32(0))
        top = store_tile(config, tmem, finish, whole, tile, sizes, warp, tile_turn)
        largest = amax.of([largest, top])
        tile_turn += 1
    amax.publish_prepared(largest, finish.target.amax)


@cute.jit
def store_tile(
    config: Constexpr[NativeConfig],
    tmem: Int32,
    finish: Finish,
    whole: Float32,
    tile: Tile,
    sizes: Sizes,
    warp: Int32,
    tile_turn: Int32,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    gated, first_token = finish.activation.is_gated, tile.first_line + warp * WARP_ROWS
    token, span, largest = first_token + cute.arch.lane_idx(), CHUNK_COLUMNS << gated, Float32(0)
    row_scale = affine.fetch_row_scale(finish.terms.a_rows, token, sizes.m, Int32(0))
    acc = cta.await_accumulator(config, tmem, warp, tile_turn)
    reverse = cta.reading_order(config, tile_turn, span)
    last_needed = (config.tensor_memory.chunks_before_release - 1) * CHUNK_COLUMNS & -span
    for done in cutlass.range(0, config.tile_n, span, unroll=1):
        offset = done ^ reverse
        column = tile.first_column + offset
        is_wanted = (first_token < tile.end_line) & (column >= 0) & (column < sizes.n)
        has_sums = is_wanted & (tile.steps > 0)
        values = read_chunk(config, acc, offset, finish.terms, row_scale, has_sums)
        values += read_chunk(
            config, acc, offset + CHUNK_COLUMNS, finish.terms, row_scale, has_sums & (gated != 0)
        )
        if done == last_needed:
            cta.release_accumulator(config, tile_turn)
        if is_wanted:
            spot = Spot(token, column >> gated, token < tile.end_line)
            largest = amax.of([largest, store_run(values, finish, whole, spot, sizes)])
    return largest


@cute.jit
def read_chunk(
    config: Constexpr[NativeConfig],
    acc: Int32,
    offset: Int32,
    terms: Affine,
    row_scale: Float32,
    when: Boolean,
) -> list[Float32]:
    """With its terms, or else zeros, which every activation keeps."""
    values = [Float32(0)] * CHUNK_COLUMNS
    if when:
        values = finish_chunk(config, tcgen05.load_chunk(acc + offset), terms.active, row_scale, offset)
    return values


@cute.jit
def store_run(values: list[Float32], finish: Finish, whole: Float32, spot: Spot, sizes: Sizes) -> Float32:
    run = activations.apply(values, finish.activation)
    tops = [amax.of(run[: NVFP4.size]), amax.of(run[NVFP4.size :])]
    if finish.target.scales != 0:
        run = scaled(run, tops, whole, finish.target, spot, sizes.m, sizes.n >> finish.activation.is_gated)
    output.store([run], finish.target, [spot], native_fp4=True)
    return cutlass.select_(spot.is_inside, amax.of(tops), Float32(0))


@cute.jit
def scaled(
    run: list[Float32],
    tops: list[Float32],
    whole: Float32,
    target: Target,
    spot: Spot,
    rows: Int32,
    columns: Int32,
) -> list[Float32]:
    """Store the scales of two blocks of NVFP4, or of one of an MX format, and divide the values by them."""
    low, high = Float32(1), Float32(1)
    if target.bound != 0:
        first, low = scales.two_level(tops[0], whole)
        second, high = scales.two_level(tops[1], whole)
        store_scales(first | second << 8, NVFP4.size, target, spot, rows, columns)
    else:
        byte, low = scales.power_of_two(amax.of(tops), target.rule)
        high = low
        store_scales(byte, MXFP8.size, target, spot, rows, columns)
    return [convert.multiply(value, (low, high)[index // NVFP4.size]) for index, value in enumerate(run)]


def store_scales(codes: Uint32, block: int, target: Target, spot: Spot, rows: Int32, columns: Int32) -> None:
    bits = block.bit_length() - 1
    address = memory.scale_address(
        target.scales, rows, columns >> bits, spot.token, spot.column >> bits, Int32(0)
    )
    memory.store("global", address, [codes], CHUNK_COLUMNS // block, when=spot.is_inside)
