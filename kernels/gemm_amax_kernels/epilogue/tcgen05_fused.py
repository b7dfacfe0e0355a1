"""From an accumulator to C: factors, bias, activation or gate, amax, and a plain or a block-scaled output.

A thread owns one token, so a gate's pairs and a block's values all lie in its own registers. It finishes a
run of 32 columns of C at a time, from one chunk of the accumulator or under a gate from two. N is a multiple
of that span, so a run lies wholly in one expert. TMA could not stop at a group's end, so the threads store.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32

from gemm_amax_kernels.arch import tcgen05
from gemm_amax_kernels.config.arguments import Affine, Finish, Sizes
from gemm_amax_kernels.config.tcgen05 import CHUNK_COLUMNS, WARP_ROWS, Tcgen05Config
from gemm_amax_kernels.epilogue import activation as activations
from gemm_amax_kernels.epilogue import affine, amax, output, runs
from gemm_amax_kernels.epilogue.output import Spot
from gemm_amax_kernels.epilogue.tcgen05 import finish_chunk, share_terms
from gemm_amax_kernels.mainloop.tcgen05 import cta
from gemm_amax_kernels.scheduler.grouped.static import GroupedScheduler
from gemm_amax_kernels.scheduler.work_tile import WorkTile


@cute.jit
def store_tiles(
    config: Constexpr[Tcgen05Config],
    tmem: Int32,
    scheduler: GroupedScheduler,
    c_map: None,
    finish: Finish,
    warp: Int32,
) -> None:
    cluster_coord, sizes, whole = (
        scheduler.cluster_coord(),
        scheduler.sizes,
        output.global_scale(finish.target),
    )
    largest, tile_state = Float32(0), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in cutlass.range(first, end, stride, unroll=1):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        if finish.terms.active:
            own = output.of_expert(finish.terms, tile.group, sizes.l, scheduler.work.pitches)
            share_terms(config, own, tile.column, sizes.n, Int32(0))
        top = store_tile(config, tmem, finish, whole, tile, sizes, warp, tile_state)
        largest = amax.of([largest, top])
        tile_state += 1
    amax.publish_prepared(largest, finish.target.amax)


@cute.jit
def store_tile(
    config: Constexpr[Tcgen05Config],
    tmem: Int32,
    finish: Finish,
    whole: Float32,
    tile: WorkTile,
    sizes: Sizes,
    warp: Int32,
    tile_state: Int32,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    gated, first_token = finish.activation.is_gated, tile.m + warp * WARP_ROWS
    token, span, largest = first_token + cute.arch.lane_idx(), CHUNK_COLUMNS << gated, Float32(0)
    row_scale = affine.fetch_row_scale(finish.terms.a_rows, token, sizes.m, Int32(0))
    acc = cta.await_accumulator(config, tmem, warp, tile_state)
    reverse = cta.reading_order(config, tile_state, span)
    last_needed = (config.tensor_memory.chunks_before_release - 1) * CHUNK_COLUMNS & -span
    for done in cutlass.range(0, config.tile_n, span, unroll=1):
        offset = done ^ reverse
        column = tile.column + offset
        is_wanted = (first_token < tile.m_end) & (column >= 0) & (column < sizes.n)
        has_sums = is_wanted & (tile.k_tiles > 0)
        values = read_chunk(config, acc, offset, finish.terms, row_scale, has_sums)
        values += read_chunk(
            config, acc, offset + CHUNK_COLUMNS, finish.terms, row_scale, has_sums & (gated != 0)
        )
        if done == last_needed:
            cta.release_accumulator(config, tile_state)
        if is_wanted:
            spot = Spot(token, column >> gated, token < tile.m_end)
            run = activations.apply(values, finish.activation)
            largest = amax.of([largest, runs.store(run, finish, whole, spot, sizes, native_fp4=True)])
    return largest


@cute.jit
def read_chunk(
    config: Constexpr[Tcgen05Config],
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
