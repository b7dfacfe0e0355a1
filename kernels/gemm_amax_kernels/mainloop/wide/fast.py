"""The main loop on the FP8 tensor cores.

They keep only about 14 bits of a sum, so each k-tile's sums are added up in float32 here. That addition can
be an FMA. So a weight's four blocks of a k-tile are folded to the largest of their own four scales, and that
scale multiplies the k-tile's sums. Nothing has to be known of the weight beforehand.

But while MMAs run, a scheduler has only about four register reads to spare in five cycles. Two additions
fit into those, and two FMAs do not. So a kernel that knows the largest scale of each whole row gives it.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import ptx, wgmma
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.formats import folding
from gemm_amax_kernels.mainloop import fp8_k_tile
from gemm_amax_kernels.mainloop.fp8_k_tile import Places, Rows
from gemm_amax_kernels.mainloop.wide import layout

# Up to this many tokens, registers hold a k-tile's sums beside the totals. Wider tiles go in equal parts.
_TOKENS_AT_ONCE, _PART = 160, 136


def set_up(config: WideConfig) -> None:
    folding.fill_table(config)


@cute.jit
def multiply(
    config: Constexpr[WideConfig],
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    k_left: Int32,
    tops: tuple = (),
) -> None:
    """With the scale bytes `tops` of the upper and the lower row, the sums are left to be scaled by them.

    A k-tile reads the next one's scales during its first MMAs, and its elements once registers are free.
    The last k-tile reads its own again. `k_left` is not needed, since a tensor pads its scales with zeros.
    """
    places = fp8_k_tile.find_places(config, layout.stage(config, Int32(0)), config.staging_bytes)
    last_state = cute.arch.make_warp_uniform(first_state + k_tiles - 1)
    width = cutlass.const_expr(2 * cute.size(acc))
    partial = wgmma.accumulators(width if width <= _TOKENS_AT_ONCE else width // ceil_div(width, _PART))
    acc.fill(0.0)
    plan = _plan(config, places, first_state, tops)
    blocks = fp8_k_tile.read_blocks(config, places, first_state)
    state, goes_on = first_state, Boolean(True)
    while goes_on:
        goes_on = state != last_state
        next_state = ptx.select(goes_on, state + 1, state)
        plan, blocks = _k_tile(config, places, acc, partial, plan, blocks, (state, next_state), tops)
        state = next_state


def _k_tile(
    config: WideConfig,
    places: Places,
    acc: cute.Tensor,
    partial: cute.Tensor,
    plan: tuple,
    blocks: Rows,
    states: tuple[Int32, Int32],
    tops: Sequence[Uint32],
) -> tuple[tuple, Rows]:
    (state, next_state), (folders, scales) = states, plan
    rows, width, part = fp8_k_tile.fold(config, blocks, folders), 2 * cute.size(acc), 2 * cute.size(partial)
    for token in range(0, width, part):
        fp8_k_tile.start(config, places, partial, rows, state, token)
        if token == 0:
            plan = _plan(config, places, next_state, tops)
        wgmma.wait(0)
        if token + part == width:
            blocks = fp8_k_tile.read_blocks(config, places, next_state)
            fp8_k_tile.pipeline(config, places).release(state, config.cluster)
        fp8_k_tile.add(acc, token, partial, scales)
    return plan, blocks


def _plan(config: WideConfig, places: Places, state: Int32, tops: Sequence[Uint32]) -> tuple:
    codes = fp8_k_tile.await_codes(config, places, state)
    if tops:
        return fp8_k_tile.plan_to(config, places, codes, tops), None
    hides_shuffles = config.tile_tokens > _TOKENS_AT_ONCE  # as a second group of MMAs follows
    top = None if hides_shuffles else fp8_k_tile.read_top(config, places, state)
    return fp8_k_tile.plan(config, places, codes, top)
