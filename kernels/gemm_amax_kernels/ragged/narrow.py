"""Ragged groups on the streaming kernel's main loop, for tiles of up to 64 tokens.

    table ──▶ loader ──full──▶ ring of stages ──▶ 8 math warps ──▶ epilogue ──▶ C, amax
                     ◀─empty──                    decode, multiply

The ring runs on from one tile to the next, so weights arrive during an epilogue. Up to 48 tokens, two CTAs
share an SM.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, memory, tma
from gemm_amax_kernels.common.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.ragged import epilogue, schedule
from gemm_amax_kernels.ragged.config import NarrowConfig, Target, Work
from gemm_amax_kernels.ragged.output import Finish
from gemm_amax_kernels.ragged.table import Table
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
        tma.describe(tokens.toint(), extents, work.token_strides, config.tile_tokens),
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
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    schedule.wait_and_let_start()

    if warp < config.math_warps:
        compute_tiles(config, table, finish, sizes, work, warp)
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
    first_turn, (first, end, stride) = Int32(0), schedule.own_patches(config, table, work)
    for patch in cutlass.range(first, end, stride, unroll=1):
        tile = schedule.find_tile(config, table, patch, sizes, work)
        for turn in cutlass.range(first_turn, first_turn + tile.steps, unroll=1):
            step = schedule.step_at(tile, turn - first_turn, work)
            place = Place(tile.first_line, tile.weight_row, Int32(0), step - turn, tile.steps)
            layout.ring(config).wait_empty(turn)
            gemm.load_stage(config, token_map, weight_maps, place, turn)
        first_turn += tile.steps


@cute.jit
def compute_tiles(
    config: Constexpr[NarrowConfig], table: Table, finish: Finish, sizes: Sizes, work: Work, warp: Int32
) -> None:
    """Every step counts as whole, since a tensor pads its scales with zeros."""
    first_turn, (first, end, stride) = Int32(0), schedule.own_patches(config, table, work)
    crew, member, largest = warp >> 3 if config.crews > 1 else 0, warp & 7, Float32(0)
    acc, rows = gemm.multiplier(config).accumulators(config.tile_tokens), scaled_weights.thread_rows(member)
    offsets = gemm.find_offsets(config, member)
    for patch in cutlass.range(first, end, stride, unroll=1):
        tile = schedule.find_tile(config, table, patch, sizes, work)
        steps = cute.arch.make_warp_uniform(tile.steps)
        fetched = epilogue.fetch(acc, finish.terms, tile, rows, sizes, work.pitches)
        acc.fill(0.0)
        for step in cutlass.range((crew - first_turn) & (config.crews - 1), steps, config.crews, unroll=1):
            gemm.multiply_step(config, acc, first_turn + step, Int32(STEP_K), offsets)
        gemm.multiplier(config).wait(0)
        first_turn += steps
        if cutlass.const_expr(config.crews > 1):
            join_crews(config, acc, crew)
        if crew == 0:
            if work.parts == 2:
                join_parts(acc)
            top = epilogue.finish_tile(config, acc, rows, fetched, finish, tile, sizes, work.parts)
            largest = amax.of([largest, top])
    if (crew == 0) & (first < end):
        amax.publish_prepared(largest, finish.target.amax)


def join_crews(config: NarrowConfig, acc: cute.Tensor, crew: Int32) -> None:
    """The first gets the second's sums, through the place where its own then go."""
    size, thread = 4 * cute.size(acc), cute.arch.thread_idx()[0] & (32 * CREW_WARPS - 1)
    address = memory.shared_base() + config.sums_offset + thread * size
    cute.arch.barrier(barrier_id=_CREWS_BARRIER, number_of_threads=32 * config.math_warps)
    words = [acc[index].bitcast(Uint32) for index in range(cute.size(acc))]
    memory.store("shared", address, words, size, when=crew == 1)
    cute.arch.barrier(barrier_id=_CREWS_BARRIER, number_of_threads=32 * config.math_warps)
    for index, word in enumerate(memory.load("shared", address, size, when=crew == 0)):
        acc[index] += word.bitcast(Float32)


def join_parts(acc: cute.Tensor) -> None:
    """A thread has both lines of a float16 token. Their sum takes the place of the first."""
    for index in range(0, cute.size(acc), 2):
        (acc[index],) = add_parts([acc[index]], [acc[index + 1]])
