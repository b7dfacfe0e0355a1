"""Ragged groups on the wide kernel's main loops, exact or fast, for Hopper and dozens of tokens an expert.

    table ──▶ loader ──full──▶ ring of stages ──▶ 2 warpgroups of 64 weights ──▶ epilogue ──▶ C, amax
                     ◀─empty──                    decode, multiply

The two CTAs of a cluster share their tokens, and so take the same steps, even if one has no column of C.
A group's last tile is seldom full. So the main loop is there in several widths, and a tile takes the least
that holds its tokens.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.common import barriers, staging, tma
from gemm_amax_kernels.common.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.common.formats import ceil_div
from gemm_amax_kernels.common.memory import LINE_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.ragged import epilogue, pairs, schedule
from gemm_amax_kernels.ragged.config import RaggedWideConfig, Target, Work
from gemm_amax_kernels.ragged.output import Finish
from gemm_amax_kernels.ragged.schedule import Tile
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.wide import gemm, layout
from gemm_amax_kernels.sm90.wide.config import MATH_WARPS, PAIR
from gemm_amax_kernels.sm90.wide.gemm import Maps


@cute.jit
def launch(
    config: Constexpr[RaggedWideConfig],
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
    addresses = tokens.toint(), weights.toint(), scales.toint()
    maps = gemm.describe(config, *addresses, schedule.as_one_matrix(sizes), work)
    finish = Finish(terms, activation, target)
    kernel(config, *maps, *pairs.describe(config, target, sizes), table.toint(), finish, sizes, work).launch(
        **gemm.launch_options(config, work.clusters), preferred_smem_carveout=100, stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[RaggedWideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    plain_map: GridConstant[TensorMap],
    gated_map: GridConstant[TensorMap],
    table: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    gemm.set_up(config, (weight_map, scale_map, token_map), warp)
    schedule.wait_and_let_start()

    if warp < MATH_WARPS:
        cute.arch.setmaxregister_increase(config.math_registers)
        compute_tiles(config, table, finish, (plain_map, gated_map), sizes, work)
        staging.drain()
    else:
        cute.arch.setmaxregister_decrease(config.loader_registers)
        if warp == MATH_WARPS:
            with cute.arch.elect_one():
                load_tiles(config, Maps(token_map, weight_map, scale_map), table, sizes, work)
        cute.arch.sync_warp()
    # A CTA's barriers must exist for as long as its neighbour may arrive on them.
    barriers.meet_cluster()


def width_of(config: RaggedWideConfig, tile: Tile) -> Int32:
    width = Int32(config.tile_tokens)
    for narrower in config.widths[-2::-1]:
        width = cutlass.select_(tile.end_line - tile.first_line <= narrower, Int32(narrower), width)
    return width


@cute.jit
def load_tiles(
    config: Constexpr[RaggedWideConfig], maps: Maps, table: Int64, sizes: Sizes, work: Work
) -> None:
    turn, (first, end, stride) = Int32(0), schedule.own_patches(config, table, work)
    for patch in cutlass.range(first, end, stride, unroll=1):
        tile = schedule.find_tile(config, table, patch, sizes, work)
        tokens = ceil_div(width_of(config, tile), PAIR * config.box_tokens) * (PAIR * config.box_tokens)
        for line in cutlass.range(tile.steps * config.stages_per_step, unroll=1):
            load_stage(config, maps, tile, tokens, line, turn)
            turn += 1


def load_stage(
    config: RaggedWideConfig, maps: Maps, tile: Tile, tokens: Int32, line: Int32, turn: Int32
) -> None:
    """The CTAs take the boxes of tokens in turn. Each has one at least, so neither can run a lap ahead."""
    stage, full = layout.stage(config, turn), layout.ring(config).full(turn)
    layout.ring(config).wait_empty(turn)
    barriers.arrive_expecting(full, config.stage_bytes - config.token_bytes + tokens * LINE_BYTES)
    gemm.load_weights(config, maps, tile.weight_row, Int32(0), line, stage, full)
    for box in range(0, config.tile_tokens // config.box_tokens, PAIR):
        token = (box + cute.arch.block_idx_in_cluster()) * config.box_tokens
        at = (line * LINE_BYTES, tile.first_line + token, 0)
        tma.multicast(
            maps.tokens, at, stage.tokens + token * LINE_BYTES, full, gemm.BOTH_CTAS, token < tokens
        )


@cute.jit
def compute_tiles(
    config: Constexpr[RaggedWideConfig], table: Int64, finish: Finish, c_maps: tuple, sizes: Sizes, work: Work
) -> None:
    acc = wgmma.accumulators(config.tile_tokens)
    turn, (first, end, stride) = Int32(0), schedule.own_patches(config, table, work)
    for patch in cutlass.range(first, end, stride, unroll=1):
        tile = schedule.find_tile(config, table, patch, sizes, work)
        steps = cute.arch.make_warp_uniform(tile.steps)
        width = cute.arch.make_warp_uniform(cutlass.select_(steps > 0, width_of(config, tile), Int32(0)))
        epilogue.warm(finish.terms, tile, sizes, work.pitches)
        multiply(config, len(config.widths), acc, width, turn, steps, sizes.k)
        turn += steps * config.stages_per_step
        # Found again, because the main loop has no registers to keep it in.
        tile = schedule.find_tile(config, table, patch, sizes, work)
        pairs.finish_tile(config, acc, finish, c_maps, tile, sizes, work.pitches)


@cute.jit
def multiply(
    config: Constexpr[RaggedWideConfig],
    choices: Constexpr[int],
    acc: cute.Tensor,
    width: Int32,
    turn: Int32,
    steps: Int32,
    k: Int32,
) -> None:
    """With one of the first `choices` widths. The accumulators past it become zeros."""
    if cutlass.const_expr(choices == 0):
        acc.fill(0.0)
    elif width == config.widths[choices - 1]:
        sums = wgmma.accumulators(config.widths[choices - 1])
        gemm.main_loop(config).multiply(config, sums, turn, steps, k)
        _extend(sums, acc)
    else:
        multiply(config, choices - 1, acc, width, turn, steps, k)


def _extend(sums: cute.Tensor, acc: cute.Tensor) -> None:
    for index in range(cute.size(acc)):
        acc[index] = sums[index] if index < cute.size(sums) else 0.0
