"""A spare warp collects the CTA's amax, and clears a fresh one, for which no launch need then come first.

    CTA 0's warp ──clears amax, and puts up a flag for each CTA──▶ that CTA's warp ──▶ amax
                                          consumer warps ──their largest──▶

The flags cross the GPU while the MMAs run.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import flags, memory
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.config.schedulers import FLAG_BYTES
from gemm_amax_kernels.epilogue import amax

_BARRIER = 2


def _word(config: ScaledConfig, warp: Int32) -> Int32:
    """They end the barriers' room."""
    return memory.shared_base() + config.shared_bytes - 4 * config.consumer_warps + 4 * warp


def hand_over(config: ScaledConfig, largest: Float32, warp: Int32) -> None:
    top = [Uint32(amax.of_warp(largest))]
    memory.store("shared", _word(config, warp), top, 4, when=cute.arch.lane_idx() == 0)
    cute.arch.barrier_arrive(barrier_id=_BARRIER, number_of_threads=32 * (config.consumer_warps + 1))


@cute.jit
def run(config: Constexpr[ScaledConfig], word: Int64, cleared: Int64) -> None:
    """`cleared` has the flags. It is null unless amax is fresh."""
    lane, cta = cute.arch.lane_idx(), cute.arch.block_idx()[0]
    if cleared != 0:
        if cta == 0:
            memory.store("global", word, [Uint32(0)], 4, when=lane == 0)
            flags.fence()
            for each in cutlass.range(lane, cute.arch.grid_dim()[0], 32, unroll=1):
                flags.put_up_after_fence(cleared + Int64(each * FLAG_BYTES))
            cute.arch.sync_warp()
        flags.take_down(cleared + Int64(cta * FLAG_BYTES))
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=32 * (config.consumer_warps + 1))
    (top,) = memory.load("shared", _word(config, lane & (config.consumer_warps - 1)), 4)
    amax.publish_prepared(top.bitcast(Float32), word)
