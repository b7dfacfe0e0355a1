"""A consumer warpgroup's pass along K, for its 64 rows of one tile."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32

from gemm_amax_kernels.arch import memory, wgmma
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.mainloop.dense import totals

# Registers hold the sums of a whole tile and the partial sums of this many of its columns.
PROMOTED_COLUMNS = 128


def operand_pipeline(config: DenseConfig) -> Pipeline:
    return Pipeline(memory.shared_base() + config.barrier_offset, config.stages)


def stage(config: DenseConfig, state: Int32) -> tuple[Int32, Int32]:
    """Where its tiles of A and B are."""
    a = memory.shared_base() + operand_pipeline(config).stage(state) * config.stage_bytes
    return a, a + config.a_bytes


def start(
    config: DenseConfig, acc: cute.Tensor, state: Int32, warp: Int32, column: int, accumulate: Boolean | bool
) -> None:
    a, b = stage(config, state)
    a += (warp >> 2) * wgmma.ROWS * LINE_BYTES
    wgmma.multiply_shared(config.operand, acc, a, b + column * LINE_BYTES, accumulate)


@cute.jit
def accumulate(
    config: Constexpr[DenseConfig],
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    warp: Int32,
    ctas: Int32,
) -> None:
    """The 16-bit tensor cores sum in float32 themselves."""
    for state in cutlass.range(first_state, first_state + k_tiles, unroll=1):
        operand_pipeline(config).wait_full(state)
        start(config, acc, state, warp, 0, accumulate=state > first_state)
        # One stage stays in flight, so the tensor cores never idle. The one before it is done.
        wgmma.wait(1)
        operand_pipeline(config).release_in_cluster(state - 1, ctas, when=state > first_state)
    wgmma.wait(0)
    operand_pipeline(config).release_in_cluster(first_state + k_tiles - 1, ctas)


@cute.jit
def promote(
    config: Constexpr[DenseConfig],
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    warp: Int32,
    ctas: Int32,
) -> None:
    """The FP8 tensor cores keep only about 14 bits of a sum, so each stage's are added up in float32 here.

    While one warpgroup adds, the other has the tensor cores. It awaits the next stage during its own MMAs.
    """
    partial = wgmma.accumulators(PROMOTED_COLUMNS)
    totals.clear(acc, never=k_tiles < 0)
    operand_pipeline(config).wait_full(first_state)
    for state in cutlass.range(first_state, first_state + k_tiles, unroll=1):
        for column in cutlass.range_constexpr(0, config.tile_n, PROMOTED_COLUMNS):
            start(config, partial, state, warp, column, accumulate=False)
            if cutlass.const_expr(column + PROMOTED_COLUMNS == config.tile_n):
                operand_pipeline(config).wait_full(state + Int32(state + 1 != first_state + k_tiles))
            wgmma.wait(0)
            if cutlass.const_expr(column + PROMOTED_COLUMNS == config.tile_n):
                operand_pipeline(config).release_in_cluster(state, ctas)
            _add(acc, column // 2, partial)


def _add(acc: cute.Tensor, start: int, partial: cute.Tensor) -> None:
    for index in range(cute.size(partial)):
        acc[start + index] += partial[index]
