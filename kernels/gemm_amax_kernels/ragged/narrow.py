"""Ragged groups on the streaming kernel's main loop, for tiles of up to 64 tokens.

    table ──▶ loader ──full──▶ ring of stages ──▶ 8 math warps ──▶ epilogue ──▶ C, amax
                     ◀─empty──                    decode, multiply

The loader claims the tiles, and names them in `notes`. The ring runs on from one to the next, so weights
arrive during an epilogue. A fast product has the main loop of `narrow_fast`.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, memory, tma
from gemm_amax_kernels.common.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.common.memory import CHUNK_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.ragged import epilogue, narrow_fast, notes, schedule
from gemm_amax_kernels.ragged import table as tables
from gemm_amax_kernels.ragged.config import NarrowConfig, Target, Work
from gemm_amax_kernels.ragged.output import Finish
from gemm_amax_kernels.streaming import gemm, layout, scaled_weights
from gemm_amax_kernels.streaming.config import CREW_WARPS, STEP_K
from gemm_amax_kernels.streaming.epilogue import add_parts
from gemm_amax_kernels.streaming.layout import Place

_CREWS_BARRIER = 2  # the epilogue has 1


@cute.jit
def launch(
    config: Constexpr[NarrowConfig],
    tokens: cute.Pointer,
    weights: cute.Pointer,
    scales: cute.Pointer,
    table: cute.Pointer,
    terms: Affine,
    activation: Activation,
    target: Target,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    extents, flat = (work.token_bytes, sizes.m * work.parts, 1), schedule.as_one_matrix(sizes)
    kernel(
        config,
        tma.describe(tokens.toint(), extents, work.token_strides, config.box_tokens),
        *scaled_weights.describe(config.weights, weights.toint(), scales.toint(), flat, work),
        table.toint(),
        Finish(terms, activation, target),
        sizes,
        work,
    ).launch(**launch_options(config, work), stream=stream)


def launch_options(config: NarrowConfig, work: Work) -> dict[str, Any]:
    return {
        "grid": (work.clusters, 1, 1),
        "block": (gemm.count_threads(config), 1, 1),
        "smem": config.shared_bytes,
        "min_blocks_per_mp": config.ctas_per_sm,
        "preferred_smem_carveout": 100,
        "use_pdl": True,
    }


@cute.kernel
def kernel(
    config: Constexpr[NarrowConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    table: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map, token_map)
        layout.ring(config).init(1, CREW_WARPS)
        notes.init(config)
        cute.arch.mbarrier_init_fence()
    if warp == 1:
        narrow_fast.set_up(config)
    cute.arch.sync_threads()
    schedule.wait_and_let_start()

    if warp < config.math_warps:
        compute_tiles(config, finish, sizes, work, warp)
    else:
        with cute.arch.elect_one():
            load_tiles(config, token_map, (weight_map, scale_map), table, sizes, work)


@cute.jit
def load_tiles(
    config: Constexpr[NarrowConfig],
    token_map: TensorMap,
    weight_maps: tuple,
    table: Int64,
    sizes: Sizes,
    work: Work,
) -> None:
    first_turn, index = Int32(0), Int32(0)
    patch, end, _ = schedule.own_patches(config, table, work)
    while patch < end:
        tile = schedule.find_tile(config, table, patch, sizes, work)
        notes.send(config, index, tile)
        for turn in cutlass.range(first_turn, first_turn + tile.steps, unroll=1):
            step = schedule.step_at(tile, turn - first_turn, work)
            place = Place(tile.first_line, tile.weight_row, Int32(0), step - turn, tile.steps)
            layout.ring(config).wait_empty(turn)
            if cutlass.const_expr(config.is_fast):
                narrow_fast.load_stage(
                    config, token_map, weight_maps, place, turn, tile.end_line - tile.first_line
                )
            else:
                gemm.load_stage(config, token_map, weight_maps, place, turn)
        first_turn, index = first_turn + tile.steps, index + 1
        patch = schedule.next_patch(patch, tables.claims(table), work)
    notes.send_end(config, index)


@cute.jit
def compute_tiles(
    config: Constexpr[NarrowConfig], finish: Finish, sizes: Sizes, work: Work, warp: Int32
) -> None:
    first_turn, index = Int32(0), Int32(0)
    crew, member, largest = warp >> 3 if config.crews > 1 else Int32(0), warp & 7, Float32(0)
    acc, rows = gemm.multiplier(config).accumulators(config.tile_tokens), scaled_weights.thread_rows(member)
    offsets = (narrow_fast if cutlass.const_expr(config.is_fast) else gemm).find_offsets(config, member)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        steps = cute.arch.make_warp_uniform(tile.steps)
        fetched = epilogue.fetch(acc, finish.terms, tile, rows, sizes, work.pitches)
        acc.fill(0.0)
        turns = (first_turn + ((crew - first_turn) & (config.crews - 1)), first_turn + steps)
        if cutlass.const_expr(config.is_fast):
            narrow_fast.multiply(config, acc, turns, offsets, epilogue.count_lines(acc, tile))
        else:
            multiply(config, acc, turns, offsets)
        tile = notes.take(config, index)  # again, because the main loop has no registers to keep it in
        first_turn, index = first_turn + steps, index + 1
        if cutlass.const_expr(config.crews > 1):
            join_crews(config, acc, crew, tile.end_line - tile.first_line)
        if crew == 0:
            if work.parts == 2:
                join_parts(acc)
            top = epilogue.finish_tile(config, acc, rows, fetched, finish, tile, sizes, work.parts)
            largest = amax.of([largest, top])
    if (crew == 0) & (index > 0):
        amax.publish_prepared(largest, finish.target.amax)


@cute.jit
def multiply(config: Constexpr[NarrowConfig], acc: cute.Tensor, turns: tuple, offsets: tuple) -> None:
    """Every step counts as whole, since a tensor pads its scales with zeros."""
    for turn in cutlass.range(turns[0], turns[1], config.crews, unroll=1):
        gemm.multiply_step(config, acc, turn, Int32(STEP_K), offsets)
    gemm.multiplier(config).wait(0)


def join_crews(config: NarrowConfig, acc: cute.Tensor, crew: Int32, lines: Int32) -> None:
    """The first gets the second's sums, through the place where its own then go. A chunk is of 8 lines."""
    threads, chunks = 32 * CREW_WARPS, range(cute.size(acc) // 4)
    start = (
        memory.shared_base() + config.sums_offset + (cute.arch.thread_idx()[0] & (threads - 1)) * CHUNK_BYTES
    )
    cute.arch.barrier(barrier_id=_CREWS_BARRIER, number_of_threads=2 * threads)
    for chunk in chunks:
        words = [acc[4 * chunk + later].bitcast(Uint32) for later in range(4)]
        when = (crew == 1) & (8 * chunk < lines)
        memory.store("shared", start + chunk * threads * CHUNK_BYTES, words, CHUNK_BYTES, when)
    cute.arch.barrier(barrier_id=_CREWS_BARRIER, number_of_threads=2 * threads)
    for chunk in chunks:
        when = (crew == 0) & (8 * chunk < lines)
        words = memory.load("shared", start + chunk * threads * CHUNK_BYTES, CHUNK_BYTES, when)
        for index, word in enumerate(words, 4 * chunk):
            acc[index] += word.bitcast(Float32)


def join_parts(acc: cute.Tensor) -> None:
    """A thread has both lines of a float16 token. Their sum takes the place of the first."""
    for index in range(0, cute.size(acc), 2):
        (acc[index],) = add_parts([acc[index]], [acc[index + 1]])
