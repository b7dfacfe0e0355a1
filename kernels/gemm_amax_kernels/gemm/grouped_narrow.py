"""Ragged groups on the streaming kernel's main loop, for tiles of up to 64 tokens.

    table ──▶ loader ──full──▶ ring of stages ──▶ 8 math warps ──▶ epilogue ──▶ C, amax
                     ◀─empty──                    decode, multiply

The loader claims the tiles, and names them in `notes`. The ring runs on from one to the next, so weights
arrive during an epilogue. A fast product has the math warps of `narrow_fast`.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import tma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.config.grouped import NarrowConfig, Target, Work
from gemm_amax_kernels.config.narrow import CREW_WARPS, STEP_K
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.epilogue import transposed as epilogue
from gemm_amax_kernels.epilogue.narrow import add_parts
from gemm_amax_kernels.epilogue.output import Finish
from gemm_amax_kernels.formats import scaled_weights
from gemm_amax_kernels.gemm import narrow as gemm
from gemm_amax_kernels.mainloop.narrow import crews, layout
from gemm_amax_kernels.mainloop.narrow import fast as narrow_fast
from gemm_amax_kernels.mainloop.narrow.layout import Place
from gemm_amax_kernels.scheduler.grouped import notes, schedule
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.grouped.schedule import Tile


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
        *scaled_weights.describe(
            config.weights, weights.toint(), scales.toint(), flat, work, config.is_streamed
        ),
        table.toint(),
        Finish(terms, activation, target),
        sizes,
        work,
    ).launch(**launch_options(config, work), stream=stream)


def launch_options(config: NarrowConfig, work: Work) -> dict[str, Any]:
    return {
        "grid": (work.ctas, 1, 1),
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
        if cutlass.const_expr(config.is_fast):
            narrow_fast.compute_tiles(config, finish, sizes, work, warp)
        else:
            compute_tiles(config, finish, sizes, work, warp)
    else:
        with cute.arch.elect_one():
            maps = token_map, (weight_map, scale_map)
            notes.deal(config, load_tile, maps, table, tables.claims(table), sizes, work)


@cute.jit
def load_tile(
    config: Constexpr[NarrowConfig], maps: tuple, tile: Tile, first_turn: Int32, work: Work
) -> None:
    token_map, weight_maps = maps
    for turn in cutlass.range(first_turn, first_turn + tile.steps, unroll=1):
        step = schedule.step_at(config, tile, turn - first_turn, work)
        place = Place(tile.first_line, tile.weight_row, Int32(0), step - turn, tile.steps)
        layout.ring(config).wait_empty(turn)
        if cutlass.const_expr(config.is_fast):
            tokens = tile.end_line - tile.first_line
            narrow_fast.load_stage(config, token_map, weight_maps, place, turn, tokens, work)
        else:
            gemm.load_stage(config, token_map, weight_maps, place, turn)


@cute.jit
def compute_tiles(
    config: Constexpr[NarrowConfig], finish: Finish, sizes: Sizes, work: Work, warp: Int32
) -> None:
    first_turn, index = Int32(0), Int32(0)
    crew, member, largest = crews.of_warp(config, warp), warp & 7, Float32(0)
    acc = gemm.multiplier(config).accumulators(config.tile_tokens)
    rows, offsets = scaled_weights.thread_rows(member), gemm.find_offsets(config, member)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        steps = cute.arch.make_warp_uniform(tile.steps)
        fetched = epilogue.fetch(acc, finish.terms, tile, rows, sizes, work.pitches)
        acc.fill(0.0)
        multiply(config, acc, crews.turns(config, crew, first_turn, steps), offsets)
        tile = notes.take(config, index)  # again, because the main loop has no registers to keep it in
        first_turn, index = first_turn + steps, index + 1
        crews.join(config, acc, crew, tile.end_line - tile.first_line)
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


def join_parts(acc: cute.Tensor) -> None:
    """A thread has both lines of a float16 token. Their sum takes the place of the first."""
    for index in range(0, cute.size(acc), 2):
        (acc[index],) = add_parts([acc[index]], [acc[index + 1]])
