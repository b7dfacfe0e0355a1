"""`narrow` in one launch, for a few bfloat16 tokens an expert. Each CTA makes a table of its own.

    ends ──▶ table ──▶ loader: weights ──────────full──▶ ring of stages ──▶ 8 math warps ──▶ epilogue
                   └─▶ 4 warps: tokens, reordered ──┘

In a layer's second product, only A can still be on its way when a CTA starts. So the table is made, and the
ring filled with weights, while the first product is ending.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64

from gemm_amax_kernels.arch import barriers, memory, tma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.config.grouped import Groups, InPlaceConfig, Target, Work
from gemm_amax_kernels.config.narrow import CREW_WARPS, STEP_K
from gemm_amax_kernels.epilogue.output import Finish
from gemm_amax_kernels.formats import scaled_weights
from gemm_amax_kernels.formats.scaled_weights import LANE_K
from gemm_amax_kernels.gemm import grouped_narrow as narrow
from gemm_amax_kernels.gemm import narrow as gemm
from gemm_amax_kernels.mainloop.narrow import layout, reordering
from gemm_amax_kernels.mainloop.narrow.layout import Place
from gemm_amax_kernels.scheduler.grouped import notes, own_table, schedule
from gemm_amax_kernels.scheduler.grouped.schedule import Tile


@cute.jit
def launch(
    config: Constexpr[InPlaceConfig],
    a: cute.Pointer,
    weights: cute.Pointer,
    scales: cute.Pointer,
    ends: cute.Pointer,
    terms: Affine,
    activation: Activation,
    target: Target,
    sizes: Sizes,
    work: Work,
    claims: cute.Pointer,
    follows_a_product: Int32,
    stream: CUstream,
) -> None:
    """The table must have room for the most tiles that M rows can make. `claims` may be null."""
    flat = schedule.as_one_matrix(sizes)
    maps = scaled_weights.describe(config.weights, weights.toint(), scales.toint(), flat, work)
    finish = Finish(terms, activation, target)
    kernel(
        config, *maps, a.toint(), ends.toint(), finish, sizes, work, claims.toint(), follows_a_product
    ).launch(**narrow.launch_options(config, work), stream=stream)


@cute.kernel
def kernel(
    config: Constexpr[InPlaceConfig],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    a: Int64,
    ends: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    claims: Int64,
    follows_a_product: Int32,
) -> None:
    warp, work = cute.arch.make_warp_uniform(cute.arch.warp_idx()), work._replace(parts=Int32(1))
    table, scratch = memory.shared_base() + config.table_offset, memory.shared_base() + config.sums_offset
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map)
        layout.ring(config).init(1 + 32, 32 * CREW_WARPS)
        notes.init(config)
        cute.arch.mbarrier_init_fence()
    if follows_a_product == 0:
        cute.arch.griddepcontrol_wait()
    groups = Groups(sizes.l, sizes.m, 1, config.tile_tokens)
    own_table.fill(gemm.count_threads(config), ends, table, scratch, groups)

    if warp == config.math_warps:
        with cute.arch.elect_one():
            notes.deal(config, load_weights, (weight_map, scale_map), table, claims, sizes, work)
    else:
        schedule.wait_and_let_start()
        if warp < config.math_warps:
            narrow.compute_tiles(config, finish, sizes, work, warp)
        else:
            load_tokens(config, a, sizes, work, warp - config.math_warps - 1)


@cute.jit
def load_weights(
    config: Constexpr[InPlaceConfig], maps: tuple, tile: Tile, first_turn: Int32, work: Work
) -> None:
    place = Place(tile.first_line, tile.weight_row, Int32(0), Int32(0), tile.steps)
    for nth in cutlass.range(tile.steps, unroll=1):
        layout.ring(config).wait_empty(first_turn + nth)
        step = schedule.step_at(config, tile, nth, work)
        gemm.load_weights(config, maps, place, step, first_turn + nth, 0)


@cute.jit
def load_tokens(config: Constexpr[InPlaceConfig], a: Int64, sizes: Sizes, work: Work, member: Int32) -> None:
    """The warps take the steps in turn. Each has its tokens in registers before it waits for their stage."""
    first_turn, index, warps = Int32(0), Int32(0), config.reordering_warps
    while notes.has_tile(config, index):
        tile = notes.take(config, index)
        for nth in cutlass.range((member - first_turn) & (warps - 1), tile.steps, warps, unroll=1):
            step = schedule.step_at(config, tile, nth, work)
            pass_on(config, a, tile, step, first_turn + nth, sizes, work)
        first_turn, index = first_turn + tile.steps, index + 1


def pass_on(
    config: InPlaceConfig, a: Int64, tile: Tile, step: Int32, turn: Int32, sizes: Sizes, work: Work
) -> None:
    """Past the group's end and past K, the tokens are zeros."""
    token, chunk = reordering.own_token_and_chunk()
    row = tile.first_line + token
    start = a + Int64(row) * work.token_strides.line + chunk * CHUNK_BYTES
    runs = [
        memory.load("global", start + 2 * Int64(k), CHUNK_BYTES, when=(row < tile.end_line) & (k < sizes.k))
        for k in (step * STEP_K + later for later in range(0, STEP_K, LANE_K))
    ]
    layout.ring(config).wait_empty(turn)
    reordering.write(config, layout.stage(config, turn).tokens, runs)
    barriers.arrive(layout.ring(config).full(turn))
