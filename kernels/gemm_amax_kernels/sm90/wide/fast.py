"""The main loop on the FP8 tensor cores.

They keep only about 14 bits of a sum, so each step's sums are added up in float32 here. That addition is
an FMA for free. So a weight's four blocks of a step are folded to the largest of their own four scales, and
that scale multiplies the step's sums. Nothing has to be known of the weight beforehand.

Lane t takes the t-th block of the step, and `rows` puts the tokens in the matching order.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.common import memory
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, E4M3, ceil_div
from gemm_amax_kernels.common.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.sm90 import folding, wgmma
from gemm_amax_kernels.sm90.folding import Offsets
from gemm_amax_kernels.sm90.wide import layout
from gemm_amax_kernels.sm90.wide.config import PAIR, WideConfig

# Up to this many tokens, registers hold a step's sums beside the totals. Wider tiles go in equal parts.
_TOKENS_AT_ONCE, _PART = 160, 128


def set_up(config: WideConfig) -> None:
    folding.fill_table(config)


@cute.jit
def multiply(
    config: Constexpr[WideConfig], acc: cute.Tensor, first_turn: Int32, steps: Int32, k_left: Int32
) -> None:
    """A step reads the next one's scales during its first MMAs, and its elements once registers are free.

    The last step reads its own again. `k_left` is not needed, since a tensor pads its scales with zeros.
    """
    width = cutlass.const_expr(2 * cute.size(acc))
    partial = wgmma.accumulators(width if width <= _TOKENS_AT_ONCE else width // ceil_div(width, _PART))
    offsets, last_turn = _find_offsets(config), first_turn + steps - 1
    acc.fill(0.0)
    folds = _read_folds(config, offsets, first_turn)
    blocks = _read_blocks(config, offsets, first_turn)
    for turn in cutlass.range(first_turn, last_turn + 1, unroll=1):
        rows = [
            folding.apply(config.weights.element.bits, block, fold.folder)
            for block, fold in zip(blocks, folds, strict=True)
        ]
        scales, next_turn = [fold.scale for fold in folds], turn + Int32(turn != last_turn)
        for token in cutlass.range_constexpr(0, width, 2 * cute.size(partial)):
            tokens = layout.stage(config, turn).tokens + token * LINE_BYTES
            wgmma.multiply_registers(E4M3, partial, rows, tokens, accumulate=False)
            if cutlass.const_expr(token == 0):
                folds = _read_folds(config, offsets, next_turn)
            wgmma.wait(0)
            if cutlass.const_expr(token + 2 * cute.size(partial) == width):
                blocks = _read_blocks(config, offsets, next_turn)
                layout.ring(config).release_in_cluster(turn, PAIR)
            folding.add_step(acc, token, partial, scales)


def _find_offsets(config: WideConfig) -> Offsets:
    """Through a shuffle, or the compiler would work them out again in each step, to spare registers."""
    upper, lane, line_bytes = layout.thread_rows()[0], cute.arch.lane_idx(), config.weight_line_bytes
    block = memory.swizzled(upper, (lane & 3) * (line_bytes // 4), line_bytes)
    offsets = (block, memory.scale_offset(upper, Int32(0)), folding.own_code())
    return Offsets(*(cute.arch.shuffle_sync(offset, lane) for offset in offsets))


def _read_blocks(config: WideConfig, offsets: Offsets, turn: Int32) -> list[list[Uint32]]:
    """The lower row is the upper ^ 1. Offsets are made of a row's bits by shifts and XORs, and so follow."""
    weights, line_bytes = layout.stage(config, turn).weights, config.weight_line_bytes

    def chunk(row: int, byte: int) -> list[Uint32]:
        offset = offsets.block ^ memory.swizzled(Int32(row), byte, line_bytes)
        return memory.load("shared", weights + offset, CHUNK_BYTES)

    return [
        [word for byte in range(0, line_bytes // 4, CHUNK_BYTES) for word in chunk(row, byte)]
        for row in (0, 1)
    ]


def _read_folds(config: WideConfig, offsets: Offsets, turn: Int32) -> list[folding.Fold]:
    layout.ring(config).wait_full(turn)
    places = [offsets.scales ^ memory.scale_offset(Int32(row), Int32(0)) for row in (0, 1)]
    rows = [memory.load("shared", layout.stage(config, turn).scales + place, ATOM_BLOCKS) for place in places]
    return [folding.plan(config, codes, offsets) for (codes,) in rows]
