"""The wide kernel's loader, main loops and sharing of K, with activations, gates and block-scaled outputs."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32

from gemm_amax_kernels.common import amax, barriers
from gemm_amax_kernels.common.arguments import Activation, Affine, Bytes, Sizes
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.fused.config import FusedWideConfig
from gemm_amax_kernels.ragged import epilogue
from gemm_amax_kernels.ragged.config import Pitches, Target
from gemm_amax_kernels.ragged.output import Finish
from gemm_amax_kernels.ragged.schedule import Tile
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.wide import gemm, layout, partials, schedule
from gemm_amax_kernels.sm90.wide.config import MATH_WARPS, STEP_K, Shares, Work
from gemm_amax_kernels.sm90.wide.gemm import Maps
from gemm_amax_kernels.sm90.wide.schedule import Piece


@cute.jit
def launch(
    config: Constexpr[FusedWideConfig],
    tokens: cute.Pointer,
    weights: cute.Pointer,
    scales: cute.Pointer,
    terms: Affine,
    activation: Activation,
    target: Target,
    sizes: Sizes,
    work: Work,
    shares: Shares,
    stream: CUstream,
) -> None:
    """L is 1."""
    maps = gemm.describe(config, tokens.toint(), weights.toint(), scales.toint(), sizes, work)
    kernel(config, *maps, Finish(terms, activation, target), sizes, work, shares).launch(
        **gemm.launch_options(config, shares.clusters), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[FusedWideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    finish: Finish,
    sizes: Sizes,
    work: Work,
    shares: Shares,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    gemm.set_up(config, (weight_map, scale_map, token_map), warp)

    if warp < MATH_WARPS:
        cute.arch.setmaxregister_increase(config.math_registers)
        cute.arch.griddepcontrol_wait()
        compute_pieces(config, finish, sizes, work, shares)
    else:
        cute.arch.setmaxregister_decrease(config.loader_registers)
        if warp == MATH_WARPS:
            with cute.arch.elect_one():
                gemm.load_pieces(config, Maps(token_map, weight_map, scale_map), sizes, shares)
        cute.arch.sync_warp()
    # A CTA's barriers must exist for as long as its neighbour may arrive on them.
    barriers.meet_cluster()


@cute.jit
def compute_pieces(
    config: Constexpr[FusedWideConfig], finish: Finish, sizes: Sizes, work: Work, shares: Shares
) -> None:
    acc = wgmma.accumulators(config.tile_tokens)
    turn = Int32(0)
    for index in cutlass.range(schedule.count_pieces(shares), unroll=1):
        piece = schedule.find_piece(afresh(shares, turn), sizes, config.tile_tokens, index)
        steps = piece.end_step - piece.first_step
        gemm.main_loop(config).multiply(config, acc, turn, steps, sizes.k - piece.first_step * STEP_K)
        turn += steps * config.stages_per_step
        piece = schedule.find_piece(afresh(shares, turn), sizes, config.tile_tokens, index)
        if piece.end_step < shares.steps:
            partials.leave(config, acc, work.partials)
        else:
            partials.collect(config, acc, work.partials, afresh(shares, turn), piece.first_step)
            finish_piece(config, acc, finish, sizes, piece)


def afresh(shares: Shares, turn: Int32) -> Shares:
    """Plus a zero that seems to vary. What follows from them then takes no register of the main loop's."""
    return Shares(*(each + (turn >> 31) for each in shares))


def finish_piece(
    config: FusedWideConfig, acc: cute.Tensor, finish: Finish, sizes: Sizes, piece: Piece
) -> None:
    one, rows = Int32(1), layout.thread_rows()
    tile = Tile(Int32(0), piece.token_row, sizes.m, piece.weight_row, piece.weight_row, steps=one)
    fetched = epilogue.fetch(acc, finish.terms, tile, rows, sizes, Pitches(Bytes(0), Bytes(0)))
    top = epilogue.finish_tile(config, acc, rows, fetched, finish, tile, sizes, parts=one)
    amax.publish_prepared(top, finish.target.amax)
