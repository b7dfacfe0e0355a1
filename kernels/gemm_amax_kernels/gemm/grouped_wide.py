"""Ragged groups on the wide kernel's main loops, exact or fast, for Hopper and dozens of tokens an expert.

    table ──▶ loader ──full──▶ ring of stages ──▶ 2 warpgroups of 64 weights ──▶ epilogue ──▶ C, amax
                 │   ◀─empty──                    decode, multiply   ▲
                 └─▶ notes ──▶ scouts ──▶ scales and terms ──────────┘

Unlike the dense kernel's, no two CTAs share their tokens. So each can claim its own tiles, and an odd count
of them idles none.

A group's last tile is seldom full. So the main loop is there in several widths, and a tile takes the least
that holds its tokens.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import barriers, ptx, tma, wgmma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.grouped import RaggedWideConfig, Target, Work
from gemm_amax_kernels.config.wide import MATH_WARPS
from gemm_amax_kernels.epilogue import pairs, scouts, staging
from gemm_amax_kernels.epilogue.output import Finish
from gemm_amax_kernels.gemm import wide as gemm
from gemm_amax_kernels.gemm.wide import Maps
from gemm_amax_kernels.mainloop.wide import exact, fast, layout
from gemm_amax_kernels.scheduler.grouped import notes, schedule
from gemm_amax_kernels.scheduler.grouped import table as tables
from gemm_amax_kernels.scheduler.grouped.schedule import Tile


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
    c_maps = pairs.describe(config, target, sizes)
    kernel(config, *maps, *c_maps, scales.toint(), table.toint(), finish, sizes, work).launch(
        grid=(work.ctas, 1, 1),
        block=(32 * (MATH_WARPS + 1 + config.scouts), 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=config.ctas_per_sm,
        preferred_smem_carveout=100,
        use_pdl=True,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[RaggedWideConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    plain_map: GridConstant[TensorMap],
    gated_map: GridConstant[TensorMap],
    scales: Int64,
    table: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map, token_map)
        layout.ring(config).init(1, MATH_WARPS)
        notes.init(config)
        scouts.init(config)
        cute.arch.mbarrier_init_fence()
    if warp == 1:
        gemm.main_loop(config).set_up(config)
    cute.arch.sync_threads()
    schedule.wait_and_let_start()

    if warp >= MATH_WARPS:  # first, since code far into a kernel is slow to start: see `cases`
        cute.arch.setmaxregister_decrease(config.loader_registers)
        if warp == MATH_WARPS:
            with cute.arch.elect_one():
                maps = Maps(token_map, weight_map, scale_map)
                notes.deal(config, load_tile, maps, table, tables.claims(table), sizes, work)
        else:
            scouts.run(config, scales, finish.terms, sizes, work.pitches, warp - MATH_WARPS - 1)
    else:
        cute.arch.setmaxregister_increase(config.math_registers)
        compute_tiles(config, finish, (plain_map, gated_map), sizes)
        staging.drain()


def width_of(config: RaggedWideConfig, tile: Tile) -> Int32:
    width = Int32(config.tile_tokens)
    for narrower in config.widths[-2::-1]:
        width = ptx.select(tile.end_line - tile.first_line <= narrower, Int32(narrower), width)
    return width


@cute.jit
def load_tile(config: Constexpr[RaggedWideConfig], maps: Maps, tile: Tile, steps: Int32, work: Work) -> None:
    """After so many `steps` of earlier tiles."""
    tokens = ceil_div(width_of(config, tile), config.box_tokens) * config.box_tokens
    for line in cutlass.range(tile.steps * config.stages_per_step, unroll=1):
        load_stage(config, maps, tile, tokens, line, steps * config.stages_per_step + line)


def load_stage(
    config: RaggedWideConfig, maps: Maps, tile: Tile, tokens: Int32, line: Int32, turn: Int32
) -> None:
    stage, full = layout.stage(config, turn), layout.ring(config).full(turn)
    layout.ring(config).wait_empty(turn)
    barriers.arrive_expecting(full, config.stage_bytes - config.token_bytes + tokens * LINE_BYTES)
    gemm.load_weights(config, maps, tile.weight_row, Int32(0), line, stage, full)
    for token in range(0, config.tile_tokens, config.box_tokens):
        at, when = (line * LINE_BYTES, tile.first_line + token, 0), token < tokens
        target = stage.tokens + token * LINE_BYTES
        tma.load_locally(maps.tokens, at, target, full, None if token < config.widths[0] else when)


@cute.jit
def compute_tiles(config: Constexpr[RaggedWideConfig], finish: Finish, c_maps: tuple, sizes: Sizes) -> None:
    acc, turn, index = wgmma.accumulators(config.tile_tokens), Int32(0), Int32(0)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        steps = cute.arch.make_warp_uniform(tile.steps)
        is_wanted = (steps > 0) & pairs.has_columns(tile, sizes)
        width = cute.arch.make_warp_uniform(ptx.select(is_wanted, width_of(config, tile), Int32(0)))
        span, tops = (turn, steps, sizes.k), scouts.take_tops(config, index)
        multiply(config, len(config.widths), acc, width, span, index, tops, finish.terms)
        tile = notes.take(config, index)  # again, because the main loop has no registers to keep it in
        pairs.store_tile(config, acc, finish, c_maps, tile, sizes)
        turn, index = turn + steps * config.stages_per_step, index + 1


@cute.jit
def multiply(
    config: Constexpr[RaggedWideConfig],
    choices: Constexpr[int],
    acc: cute.Tensor,
    width: Int32,
    span: tuple,
    index: Int32,
    tops: tuple,
    terms: Affine,
) -> None:
    """With one of the first `choices` widths, and then the terms. With none, the stages pass unread.

    `span` is the first turn, the count of steps, and K.
    """
    if cutlass.const_expr(choices == 0):
        for turn in cutlass.range(span[0], span[0] + span[1] * config.stages_per_step, unroll=1):
            layout.ring(config).wait_full(turn)
            layout.ring(config).release(turn)
        acc.fill(0.0)
        scouts.drop_terms(config, index)
    elif width == config.widths[choices - 1]:
        sums = wgmma.accumulators(config.widths[choices - 1])
        if cutlass.const_expr(config.is_fast):
            fast.multiply(config, sums, *span, tops)
        else:
            exact.multiply(config, sums, *span)
        scouts.apply_terms(config, index, sums, tops, terms)
        wgmma.extend(sums, acc)
    else:
        multiply(config, choices - 1, acc, width, span, index, tops, terms)
