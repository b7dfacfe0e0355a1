"""The wide kernel's loader, main loops and sharing of K, with activations, gates and block-scaled outputs.

Finding a piece takes a chain of divisions, and the math warps have no registers to keep one in. So the
loader, which finds it anyway, leaves them a note in shared memory.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, memory, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Activation, Affine, Bytes, Sizes
from gemm_amax_kernels.config.fused import FusedWideConfig
from gemm_amax_kernels.config.grouped import Pitches, Target
from gemm_amax_kernels.config.wide import MATH_WARPS, STEP_K, Shares, Work
from gemm_amax_kernels.epilogue import cases, pairs, staging
from gemm_amax_kernels.epilogue import transposed as epilogue
from gemm_amax_kernels.epilogue.output import Finish
from gemm_amax_kernels.gemm import wide as gemm
from gemm_amax_kernels.gemm.wide import Maps
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler import partials
from gemm_amax_kernels.scheduler import stream_k as schedule
from gemm_amax_kernels.scheduler.grouped.schedule import Tile
from gemm_amax_kernels.scheduler.stream_k import Piece

_ONE_EXPERT = Pitches(Bytes(0), Bytes(0))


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
    finish = Finish(terms, activation, target)
    kernel(config, *maps, *pairs.describe(config, target, sizes), finish, sizes, work, shares).launch(
        **gemm.launch_options(config, shares.clusters), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[FusedWideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    plain_map: GridConstant[TensorMap],
    gated_map: GridConstant[TensorMap],
    finish: Finish,
    sizes: Sizes,
    work: Work,
    shares: Shares,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    gemm.set_up(config, (weight_map, scale_map, token_map), warp)
    cute.arch.griddepcontrol_launch_dependents()

    if warp >= MATH_WARPS:  # first, since code far into a kernel is slow to start: see `cases`
        cute.arch.setmaxregister_decrease(config.loader_registers)
        if warp == MATH_WARPS:
            with cute.arch.elect_one():
                gemm.load_pieces(config, Maps(token_map, weight_map, scale_map), sizes, shares, leave_note)
        cute.arch.sync_warp()
    else:
        cute.arch.setmaxregister_increase(config.math_registers)
        cute.arch.griddepcontrol_wait()
        compute_pieces(config, finish, (plain_map, gated_map), sizes, work, shares)
        staging.drain()
    # A CTA's barriers must exist for as long as its neighbour may arrive on them.
    barriers.meet_cluster()


@cute.jit
def compute_pieces(
    config: Constexpr[FusedWideConfig],
    finish: Finish,
    c_maps: tuple,
    sizes: Sizes,
    work: Work,
    shares: Shares,
) -> None:
    acc = wgmma.accumulators(config.tile_tokens)
    turn = Int32(0)
    for index in cutlass.range(schedule.count_pieces(shares), unroll=1):
        layout.ring(config).wait_full(turn)
        piece = read_note(config, index, sizes)
        steps = piece.end_step - piece.first_step
        gemm.main_loop(config).multiply(config, acc, turn, steps, sizes.k - piece.first_step * STEP_K)
        turn += steps * config.stages_per_step
        piece = read_note(config, index, sizes)
        if piece.end_step < shares.steps:
            partials.leave(config, acc, work.partials)
        else:
            if piece.first_step > 0:
                partials.collect(config, acc, work.partials, schedule.afresh(shares, turn), piece.first_step)
            tile = as_tile(piece, sizes)
            fetched = epilogue.fetch(acc, finish.terms, tile, layout.thread_rows(), sizes, _ONE_EXPERT)
            epilogue.scale(config, acc, fetched, _with_one_branch_less(config, finish.terms), tile)
            pairs.store_tile(config, acc, finish, c_maps, tile, sizes, cases.OF_FUSED_WIDE)


def _with_one_branch_less(config: FusedWideConfig, terms: Affine) -> Affine:
    """Folded tokens always have scales. And scales of one can carry a gain, which takes fewer registers."""
    return terms._replace(a_rows=Int64(1)) if config.is_fast or config.gain else terms


def _note(config: FusedWideConfig, index: Int32) -> Int32:
    return memory.shared_base() + config.notes_offset + (index & (config.notes - 1)) * config.note_bytes


def leave_note(config: FusedWideConfig, index: Int32, piece: Piece) -> None:
    """For the math warps, which may read it once the piece's first stage is full."""
    numbers = (piece.token_row, piece.weight_row, piece.first_step, piece.end_step)
    memory.store("shared", _note(config, index), list(map(Uint32, numbers)), config.note_bytes)


def read_note(config: FusedWideConfig, index: Int32, sizes: Sizes) -> Piece:
    words = memory.load("shared", _note(config, index), config.note_bytes)
    token_row, weight_row, *steps = (cute.arch.make_warp_uniform(Int32(word)) for word in words)
    return Piece(token_row, sizes.m, Int32(0), weight_row, Int32(0), *steps)


def as_tile(piece: Piece, sizes: Sizes) -> Tile:
    return Tile(Int32(0), piece.token_row, sizes.m, piece.weight_row, piece.weight_row, steps=Int32(1))
