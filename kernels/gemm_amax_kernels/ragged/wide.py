"""Ragged groups on the wide kernel's main loops, exact or fast, for Hopper and hundreds of tokens an expert.

    table ──▶ loader ──full──▶ ring of stages ──▶ 2 warpgroups of 64 weights ──▶ epilogue ──▶ C, amax
                     ◀─empty──                    decode, multiply

The two CTAs of a cluster share their tokens, and so take the same steps, even if one has no column of C.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.common import barriers
from gemm_amax_kernels.common.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.ragged import epilogue, schedule
from gemm_amax_kernels.ragged.config import RaggedWideConfig, Target, Work
from gemm_amax_kernels.ragged.output import Finish
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.wide import gemm, layout
from gemm_amax_kernels.sm90.wide.config import MATH_WARPS
from gemm_amax_kernels.sm90.wide.gemm import Maps
from gemm_amax_kernels.sm90.wide.schedule import Piece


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
    kernel(config, *maps, table.toint(), Finish(terms, activation, target), sizes, work).launch(
        **gemm.launch_options(config, work.clusters), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[RaggedWideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    table: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    gemm.set_up(config, (weight_map, scale_map, token_map), warp)
    cute.arch.griddepcontrol_wait()

    if warp < MATH_WARPS:
        cute.arch.setmaxregister_increase(config.math_registers)
        compute_tiles(config, table, finish, sizes, work)
    else:
        cute.arch.setmaxregister_decrease(config.loader_registers)
        if warp == MATH_WARPS:
            with cute.arch.elect_one():
                load_tiles(config, Maps(token_map, weight_map, scale_map), table, sizes, work)
        cute.arch.sync_warp()
    # A CTA's barriers must exist for as long as its neighbour may arrive on them.
    barriers.meet_cluster()


@cute.jit
def load_tiles(
    config: Constexpr[RaggedWideConfig], maps: Maps, table: Int64, sizes: Sizes, work: Work
) -> None:
    turn, (first, end, stride) = Int32(0), schedule.own_patches(config, table, work)
    for patch in cutlass.range(first, end, stride, unroll=1):
        tile, zero = schedule.find_tile(config, table, patch, sizes, work), Int32(0)
        piece = Piece(tile.first_line, tile.end_line, zero, tile.weight_row, zero, zero, tile.steps)
        for line in cutlass.range(tile.steps * config.stages_per_step, unroll=1):
            gemm.load_stage(config, maps, piece, line, turn)
            turn += 1


@cute.jit
def compute_tiles(
    config: Constexpr[RaggedWideConfig], table: Int64, finish: Finish, sizes: Sizes, work: Work
) -> None:
    acc = wgmma.accumulators(config.tile_tokens)
    turn, (first, end, stride) = Int32(0), schedule.own_patches(config, table, work)
    for patch in cutlass.range(first, end, stride, unroll=1):
        steps = cute.arch.make_warp_uniform(schedule.find_tile(config, table, patch, sizes, work).steps)
        if steps > 0:
            gemm.main_loop(config).multiply(config, acc, turn, steps, sizes.k)
        else:
            acc.fill(0.0)
        turn += steps * config.stages_per_step
        # Found again, because the main loop has no registers to keep it in.
        tile, rows = schedule.find_tile(config, table, patch, sizes, work), layout.thread_rows()
        fetched = epilogue.fetch(config, finish.terms, tile, rows, sizes, work)
        epilogue.finish_tile(config, acc, rows, fetched, finish, tile, sizes, work)
