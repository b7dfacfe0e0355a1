"""`narrow`'s main loop on the FP8 tensor cores, with about half the instructions of the exact one.

The weights lie as in `scaled_weights`, and are folded as in `sm90.wide.fast`. A warp waits for its own MMAs,
since its scheduler has three others to run. Their time adds to that of the folding, so the loop is there in
several widths, and a tile takes the least that holds its tokens.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gemm_amax_kernels.common import barriers, memory, tma
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, E4M3, ceil_div
from gemm_amax_kernels.common.memory import LINE_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.ragged.config import NarrowConfig, NarrowFastConfig
from gemm_amax_kernels.sm90 import folding, wgmma
from gemm_amax_kernels.sm90.folding import Offsets
from gemm_amax_kernels.streaming import gemm, layout, scaled_weights
from gemm_amax_kernels.streaming.layout import Place

_TOKENS_AT_ONCE = 48  # Registers hold a step's sums for so many. Wider tiles go in equal parts.
_LOWER_ROW = 8


def set_up(config: NarrowConfig) -> None:
    """The exact loop needs nothing."""
    if config.is_fast:
        folding.fill_table(config)


def find_offsets(config: NarrowFastConfig, warp: Int32) -> Offsets:
    block, own_scale = scaled_weights.find_offsets(config, warp)
    others = (own_scale & -ATOM_BLOCKS, folding.own_code())
    return Offsets(block, *(cute.arch.shuffle_sync(each, cute.arch.lane_idx()) for each in others))


def load_stage(
    config: NarrowFastConfig,
    token_map: TensorMap,
    weight_maps: tuple,
    place: Place,
    turn: Int32,
    tokens: Int32,
) -> None:
    """Of the tokens, only the boxes that the tile's width reaches."""
    step, box_bytes = place.first_step + turn, config.box_tokens * LINE_BYTES
    boxes = ceil_div(cutlass.min(tokens, config.tile_tokens), config.box_tokens)
    gemm.load_weights(config, weight_maps, place, step, turn, boxes * box_bytes)
    for box in range(config.tile_tokens // config.box_tokens):
        at = (step * LINE_BYTES, place.token_row + box * config.box_tokens, 0)
        target = layout.stage(config, turn).tokens + box * box_bytes
        tma.load_locally(token_map, at, target, layout.ring(config).full(turn), when=box < boxes)


@cute.jit
def multiply(
    config: Constexpr[NarrowFastConfig],
    acc: cute.Tensor,
    turns: tuple,
    offsets: Offsets,
    tokens: Int32,
) -> None:
    """`turns` are the crew's first, and the tile's end."""
    fewer = 0
    for index in cutlass.range_constexpr(len(config.widths)):
        width = cutlass.const_expr(config.widths[index])
        if (fewer < tokens) & (tokens <= width):
            for turn in cutlass.range(turns[0], turns[1], config.crews, unroll=1):
                _multiply_step(config, width, acc, turn, offsets)
        fewer = width


def _multiply_step(
    config: NarrowFastConfig, width: int, acc: cute.Tensor, turn: Int32, offsets: Offsets
) -> None:
    ring, stage, element = layout.ring(config), layout.stage(config, turn), config.weights.element
    ring.wait_full(turn)
    places = [stage.scales + offsets.scales + memory.scale_offset(row, 0) for row in (0, _LOWER_ROW)]
    codes = [memory.load("shared", place, ATOM_BLOCKS)[0] for place in places]
    blocks = [scaled_weights.read_elements(config, stage, offsets.block, row) for row in (0, _LOWER_ROW)]
    folds = [folding.plan(config, each, offsets) for each in codes]
    rows = [
        folding.apply(element.bits, block, fold.folder) for block, fold in zip(blocks, folds, strict=True)
    ]
    part = width // ceil_div(width, _TOKENS_AT_ONCE)
    for token in range(0, width, part):
        partial = wgmma.accumulators(part)
        wgmma.multiply_registers(E4M3, partial, rows, stage.tokens + token * LINE_BYTES, accumulate=False)
        wgmma.wait(0)
        if token + part == width:
            barriers.arrive(ring.empty(turn), when=cute.arch.lane_idx() == 0)
        folding.add_step(acc, token, partial, [fold.scale for fold in folds])
