"""`gemm`'s main loop over ragged groups of tokens, each with an expert of its own.

    tiles ──table──▶ loader ──full──▶ ring of stages ──▶ 8 math warps ──▶ sums ──▶ activation ──▶ C, amax
                            ◀─empty──                    decode, multiply

The kernel is persistent. The loader and the math warps walk the same tiles, and the ring runs on from one to
the next, so weights arrive during an epilogue. Unless the tiles are wide, two CTAs share an SM. K is never
split: the experts give enough tiles.

B is one matrix of E·N rows, since that is how its scales are blocked. So tiles start at multiples of 128 of
those rows, and where an expert does not, its first and last tile have columns that are dropped. So are the
tokens past the end of a group. Neither reaches another sum.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, GridConstant, Int32, Int64

from gemm_amax_kernels.common import activation as activations
from gemm_amax_kernels.common import affine, amax, convert, memory, scheduler, tma
from gemm_amax_kernels.common.arguments import Activation, Affine, Sizes
from gemm_amax_kernels.common.formats import F32, OUTPUTS, Number, ceil_div
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.streaming import epilogue, gemm, layout, scaled_weights, tiles
from gemm_amax_kernels.streaming.config import (
    CREW_WARPS,
    RAGGED_OUTPUTS,
    STEP_K,
    SUMS_PITCH,
    TILE_WEIGHTS,
    Experts,
    RaggedConfig,
    Work,
)
from gemm_amax_kernels.streaming.epilogue import LANE_COLUMNS
from gemm_amax_kernels.streaming.layout import Place


class Finish(NamedTuple):
    """What only the epilogue needs."""

    c: Int64
    terms: Affine
    activation: Activation


class Assignment(NamedTuple):
    """A tile of C. With no expert behind it, it has no steps, and is filled with zeros."""

    tokens: tiles.Tile
    weight_row: Int32
    first_column: Int32  # which is negative if the tile starts in an earlier expert
    steps: Int32

    def place(self, turn: Int32) -> Place:
        """Such that this turn of the ring is its first step."""
        return Place(self.tokens.first, self.weight_row, Int32(0), -turn, self.steps)


def assign(table: Int64, index: Int32, sizes: Sizes, experts: Experts) -> Assignment:
    """A token tile's weight tiles follow each other, so a wave of CTAs has few experts, which stay in L2."""
    token_tile, weight_tile = scheduler.divide(index, experts.weight_tiles)
    tokens = tiles.find(table, token_tile)
    start = tokens.expert * sizes.n
    weight_row = (start & -TILE_WEIGHTS) + weight_tile * TILE_WEIGHTS
    has_weights = (tokens.expert < sizes.l) & (weight_row - start < sizes.n)
    steps = cutlass.select_(has_weights, ceil_div(sizes.k, STEP_K), Int32(0))
    return Assignment(tokens, weight_row, weight_row - start, steps)


@cute.jit
def launch(
    config: Constexpr[RaggedConfig],
    tokens: cute.Pointer,
    weights: cute.Pointer,
    scales: cute.Pointer,
    table: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    activation: Activation,
    sizes: Sizes,
    work: Work,
    experts: Experts,
    stream: CUstream,
) -> None:
    """`sizes` has all rows of A, one expert's N, and E as L. N is a multiple of 4."""
    extents = (2 * ceil_div(sizes.k, STEP_K) * STEP_K, sizes.m * work.parts, 1)
    token_map = tma.describe(tokens.toint(), extents, work.token_strides, config.tile_tokens)
    flat = Sizes(sizes.m, sizes.l * sizes.n, sizes.k, Int32(1))
    weight_maps = scaled_weights.describe(config.weights, weights.toint(), scales.toint(), flat, work)
    finish = Finish(c.toint(), terms, activation)
    kernel(
        config, token_map, *weight_maps, table.toint(), amax_word.toint(), finish, sizes, work, experts
    ).launch(
        grid=(experts.ctas, 1, 1),
        block=(gemm.count_threads(config), 1, 1),
        smem=config.shared_bytes,
        min_blocks_per_mp=config.ctas_per_sm,
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[RaggedConfig],
    token_map: GridConstant[TensorMap],
    weight_map: GridConstant[TensorMap],
    scale_map: GridConstant[TensorMap],
    table: Int64,
    amax_word: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    experts: Experts,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if cute.arch.thread_idx()[0] == 0:
        tma.prefetch(weight_map, scale_map, token_map)
        layout.ring(config).init(1, CREW_WARPS)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()

    if warp < CREW_WARPS:
        amax.publish_prepared(compute_tiles(config, table, finish, sizes, work, experts, warp), amax_word)
    else:
        with cute.arch.elect_one():
            load_tiles(config, token_map, weight_map, scale_map, table, sizes, experts)


@cute.jit
def load_tiles(
    config: Constexpr[RaggedConfig],
    token_map: TensorMap,
    weight_map: TensorMap,
    scale_map: TensorMap,
    table: Int64,
    sizes: Sizes,
    experts: Experts,
) -> None:
    first_turn, count = Int32(0), tiles.count(table) * experts.weight_tiles
    for index in cutlass.range(cute.arch.block_idx()[0], count, experts.ctas, unroll=1):
        place = assign(table, index, sizes, experts).place(first_turn)
        for turn in cutlass.range(first_turn, first_turn + place.steps, unroll=1):
            layout.ring(config).wait_empty(turn)
            gemm.load_stage(config, token_map, (weight_map, scale_map), place, turn)
        first_turn += place.steps


@cute.jit
def compute_tiles(
    config: Constexpr[RaggedConfig],
    table: Int64,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    experts: Experts,
    warp: Int32,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    first_turn, count, largest = Int32(0), tiles.count(table) * experts.weight_tiles, Float32(0)
    acc = gemm.multiplier(config).accumulators(config.tile_tokens)
    for index in cutlass.range(cute.arch.block_idx()[0], count, experts.ctas, unroll=1):
        own = assign(table, index, sizes, experts)
        # Every lane has loaded the same. wgmma needs the compiler to know that of its loop.
        steps = cute.arch.make_warp_uniform(own.steps)
        column_terms = fetch_terms(finish.terms, own, sizes, experts)
        acc.fill(0.0)
        for step in cutlass.range(steps, unroll=1):
            gemm.multiply_step(config, acc, first_turn + step, sizes.k - step * STEP_K, warp)
        gemm.multiplier(config).wait(0)
        first_turn += steps

        epilogue.leave_sums(config, acc, Int32(0), scaled_weights.thread_rows(warp))
        epilogue.sync_math_warps(config)
        largest = amax.of([largest, store_tokens(config, finish, column_terms, own, sizes, work, warp)])
    return largest


def lane_column(own: Assignment) -> Int32:
    return own.first_column + LANE_COLUMNS * cute.arch.lane_idx()


def fetch_terms(terms: Affine, own: Assignment, sizes: Sizes, experts: Experts) -> list[affine.ColumnTerms]:
    """Where there is no such expert or column, they are those of the nearest."""
    expert, column = Int64(cutlass.min(own.tokens.expert, sizes.l - 1)), cutlass.max(lane_column(own), 0)
    terms = terms._replace(
        b_global=terms.b_global + expert * experts.global_pitch, bias=terms.bias + expert * experts.bias_pitch
    )
    return [affine.fetch_terms(terms, column + index, sizes.n, Int32(0)) for index in range(LANE_COLUMNS)]


@cute.jit
def store_tokens(
    config: Constexpr[RaggedConfig],
    finish: Finish,
    column_terms: list[affine.ColumnTerms],
    own: Assignment,
    sizes: Sizes,
    work: Work,
    warp: Int32,
) -> Float32:
    """A warp takes a token at a time, and a lane four of its columns."""
    column, largest = lane_column(own), Float32(0)
    is_inside = (column >= 0) & (column < sizes.n)
    lines = cutlass.min(config.tile_tokens, own.tokens.end - own.tokens.first)
    for line in cutlass.range(warp * work.parts, lines, CREW_WARPS * work.parts, unroll=1):
        token = (own.tokens.first + line) >> (work.parts - 1)
        row_scale = affine.fetch_row_scale(finish.terms.a_rows, token, sizes.m, Int32(0))
        sums = read_sums(config, line)
        if work.parts == 2:
            sums = epilogue.add_parts(sums, read_sums(config, line + 1))
        values = finished(sums, row_scale, column_terms, finish.activation, is_inside & (own.steps > 0))
        largest = amax.of([largest, *values])
        row = memory.line_address(finish.c, work.c_strides, token, Int32(0))
        if is_inside:
            for index in cutlass.range_constexpr(len(RAGGED_OUTPUTS)):
                if work.output == OUTPUTS.index(RAGGED_OUTPUTS[index]):
                    store(RAGGED_OUTPUTS[index], row, column, values, finish.activation.is_gated != 0)
    return largest


def read_sums(config: RaggedConfig, line: Int32) -> list[Float32]:
    address = memory.shared_base() + config.sums_offset + line * SUMS_PITCH
    size = 4 * LANE_COLUMNS
    return convert.widen(memory.load("shared", address + size * cute.arch.lane_idx(), size), F32)


def finished(
    sums: list[Float32],
    row_scale: Float32,
    terms: list[affine.ColumnTerms],
    activation: Activation,
    is_real: Boolean,
) -> list[Float32]:
    values = activations.apply(
        list(map(affine.apply, [total * row_scale for total in sums], terms)), activation
    )
    return [cutlass.select_(is_real, value, Float32(0)) for value in values]


def store(output: Number, row: Int64, column: Int32, values: list[Float32], is_gated: Boolean) -> None:
    for count, when in ((LANE_COLUMNS, ~is_gated), (LANE_COLUMNS // 2, is_gated)):
        size = count * output.bits // 8
        words = convert.narrow(values[:count], output)
        memory.store("global", row + Int64(column >> 2) * size, words, size, when=when)
