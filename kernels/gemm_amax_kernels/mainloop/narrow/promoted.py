"""The main loop for weights whose scales multiply each k-tile's sums.

If A has such scales too, they are read in place. For an exact product a pass has made float16 of its bare
elements. For a fast one, the FP8 tensor cores read both operands from the stage, and nothing is decoded.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, memory, ptx, wgmma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, BF16, E4M3, ceil_div
from gemm_amax_kernels.config.narrow import TILE_K, NarrowConfig
from gemm_amax_kernels.formats import fp8_block
from gemm_amax_kernels.formats.interface import Decoding
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.narrow import exact, layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile


class _Scales(NamedTuple):
    """A k-tile's: of the thread's upper and lower row, and of the lane's token in every 32."""

    weights: list[Float32]
    tokens: list[Uint32]


def locate(config: NarrowConfig, a: Matrix, sizes: Sizes, tile: WorkTile, first_state: Int32) -> list[Int64]:
    """The scales of those tokens, for state 0. They are null if A has none."""
    if config.operand == BF16:
        return []
    blocks, first = ATOM_BLOCKS * ceil_div(sizes.k, TILE_K), tile.m + cute.arch.lane_idx()
    rows = [cutlass.min(first + later, sizes.m - 1) for later in range(0, config.tile_tokens, 32)]
    start = a.scales + Int64(tile.k_begin - first_state) * ATOM_BYTES
    places = (memory.scale_address(start, sizes.m, blocks, row, Int32(0), tile.batch) for row in rows)
    return [ptx.select(a.scales != 0, place, Int64(0)) for place in places]


def _overlaps(config: NarrowConfig) -> bool:
    """Whether a k-tile is finished only once the next has been read. Else other warps fill the wait."""
    return config.uses_wgmma and config.consumer_groups == config.ctas_per_sm == 1


@cute.jit
def multiply(
    config: Constexpr[NarrowConfig], acc: cute.Tensor, states: tuple, offsets: tuple, places: list[Int64]
) -> None:
    partial, scales = exact.accumulators(config), _Scales([Float32(0)] * 2, [Uint32(0)] * len(places))
    partial.fill(0.0)
    for state in cutlass.range(states[0], states[1], config.consumer_groups, unroll=1):
        scales = _k_tile(config, acc, partial, state, offsets, places, scales, state > states[0])
    if cutlass.const_expr(_overlaps(config)):
        _finish(config, acc, partial, states[1] - 1, places, scales, states[1] > states[0])


def _k_tile(
    config: NarrowConfig,
    acc: cute.Tensor,
    partial: cute.Tensor,
    state: Int32,
    offsets: tuple,
    places: list[Int64],
    earlier: _Scales,
    follows_one: Boolean,
) -> _Scales:
    format, stage, mma = format_of(config.weights), layout.stage(config, state), exact.multiplier(config)
    tokens = [memory.load("global", each + Int64(state) * ATOM_BYTES, 4, each != 0)[0] for each in places]
    layout.pipeline(config).wait_full(state)
    loaded = format.read(stage.weights, stage.scales, Int32(TILE_K), offsets[0])
    scales = _Scales(fp8_block.row_scales(loaded), tokens)
    if config.operand == E4M3:
        _finish(config, acc, partial, state - 1, places, earlier, follows_one)
        warpgroup = cute.arch.make_warp_uniform(cute.arch.warp_idx() >> 2)
        weights = stage.weights + warpgroup * (wgmma.ROWS * LINE_BYTES)
        wgmma.multiply_shared(E4M3, partial, weights, stage.tokens, accumulate=False)
        return scales
    for line, rows in enumerate(format.decode(loaded, config.operand, Decoding.IN_HALVES)):
        if line == 0 and _overlaps(config):
            _finish(config, acc, partial, state - 1, places, earlier, follows_one)
        tile = layout.token_line(config, state, line) + offsets[1]
        mma.multiply_registers(config.operand, partial, rows, tile, accumulate=line > 0)
        mma.wait(int(_overlaps(config)))
    if not _overlaps(config):
        _finish(config, acc, partial, state, places, scales, True)
    return scales


def _finish(
    config: NarrowConfig,
    acc: cute.Tensor,
    partial: cute.Tensor,
    state: Int32,
    places: list[Int64],
    scales: _Scales,
    exists: Boolean | bool,
) -> None:
    exact.drain(config)
    arrives = None if config.has_own_table else (cute.arch.lane_idx() == 0) & exists
    barriers.arrive(layout.pipeline(config).empty(state), when=arrives)
    if places:
        _promote(acc, partial, scales, cute.arch.vote_all_sync(places[0] != 0))
    else:
        fp8_block.promote(acc, partial, scales.weights)


@cute.jit
def _promote(acc: cute.Tensor, partial: cute.Tensor, scales: _Scales, has_both: Boolean) -> None:
    if has_both:
        fp8_block.promote(acc, partial, scales.weights, _of_columns(scales.tokens))
    else:
        fp8_block.promote(acc, partial, scales.weights)


def _of_columns(tokens: list[Uint32]) -> Callable[[int], Float32]:
    """Each is shuffled only when it is needed, which spares registers."""
    first = wgmma.first_of_thread()[1]
    return functools.cache(
        lambda column: cute.arch.shuffle_sync(tokens[column // 32], first + column % 32).bitcast(Float32)
    )
