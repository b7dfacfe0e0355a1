"""What the pass `tokens` does, done to each stage in shared memory by warps beside the consumers.

    producer ──landed──▶ reordering warps ──full──▶ consumer groups

There is one such warp for each of the SM's schedulers, and they take the k-tiles in turn. A single one would
hold up the consumer warps that share its scheduler, and the others would wait for those.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import barriers, memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.config.narrow import TILE_K, NarrowConfig
from gemm_amax_kernels.formats import order
from gemm_amax_kernels.mainloop.narrow import layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_HALF_LINE = LINE_BYTES // 2  # the 32 values of one decoding lane


@cute.jit
def reorder_tile(config: Constexpr[NarrowConfig], tile: WorkTile, first_state: Int32) -> None:
    for state in cutlass.range(first_state, tile.k_tiles, config.reordering_warps, unroll=1):
        layout.landings(config).wait_full(state)
        for eight in cutlass.range_constexpr(config.tile_tokens // 8):
            _reorder(config, layout.stage(config, state).tokens + eight * SWIZZLE_BYTES)
        ptx.emit("fence.proxy.async.shared::cta;")  # for wgmma, and for TMA on the next phase
        barriers.arrive(layout.pipeline(config).full(state))


def own_token_and_chunk() -> tuple[Int32, Int32]:
    """One of eight, and w. It reads the w-th chunk of each half line, and writes the w-th half line."""
    return cute.arch.lane_idx() & 7, cute.arch.lane_idx() >> 3


def _chunk(config: NarrowConfig, tokens: Int32, half_line: Int32 | int, index: Int32 | int) -> Int32:
    within = memory.swizzled(own_token_and_chunk()[0], (half_line & 1) * _HALF_LINE + index * CHUNK_BYTES)
    return tokens + (half_line >> 1) * config.tile_tokens * LINE_BYTES + within


def _reorder(config: NarrowConfig, tokens: Int32) -> None:
    chunks = [_chunk(config, tokens, lane, own_token_and_chunk()[1]) for lane in range(4)]
    write(config, tokens, [memory.load("shared", chunk, CHUNK_BYTES) for chunk in chunks])


def write(config: NarrowConfig, tokens: Int32, runs: list[list[Uint32]]) -> None:
    if config.weights.line_bytes < TILE_K:  # fp4
        runs = [order.four_apart(run) for run in runs]
    cute.arch.sync_warp()
    for index, words in enumerate(zip(*runs, strict=True)):
        memory.store(
            "shared", _chunk(config, tokens, own_token_and_chunk()[1], index), list(words), CHUNK_BYTES
        )
