"""The loader: one thread. CTAs that need the same tile each fetch a slice of it, for all of them."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gemm_amax_kernels.arch import barriers, tma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Schedule, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.mainloop.dense import multiply
from gemm_amax_kernels.scheduler.static import StaticWalk


def _k_bytes(config: DenseConfig, sizes: Sizes) -> Int32:
    return sizes.k * (config.operand.bits // 8)


def count_steps(config: DenseConfig, sizes: Sizes) -> Int32:
    return ceil_div(_k_bytes(config, sizes), LINE_BYTES)


def describe(config: DenseConfig, a: Matrix, b: Matrix, sizes: Sizes, schedule: Schedule) -> list[TensorMap]:
    slices = (
        (a, sizes.m, config.tile_m // schedule.cluster_n),
        (b, sizes.n, config.tile_n // schedule.cluster_m),
    )
    return [
        tma.describe(each.elements, (_k_bytes(config, sizes), rows, sizes.l), each.layout.strides, lines)
        for each, rows, lines in slices
    ]


@cute.jit
def load_tiles(config: Constexpr[DenseConfig], a_map: TensorMap, b_map: TensorMap, walk: StaticWalk) -> None:
    seat, turn = walk.seat(), Int32(0)
    a_slice = seat.n * config.tile_m // walk.schedule.cluster_n
    b_slice = seat.m * config.tile_n // walk.schedule.cluster_m
    first, end, stride = walk.patches()
    for patch in range(first, end, stride):
        tile = walk.tile(config, seat, patch)
        for k_byte in cutlass.range(0, count_steps(config, walk.sizes) * LINE_BYTES, LINE_BYTES, unroll=1):
            ring = multiply.operand_ring(config)
            a_smem, b_smem = multiply.stage(config, turn)
            a_at, b_at = (k_byte, tile.m + a_slice, tile.batch), (k_byte, tile.n + b_slice, tile.batch)
            ring.wait_empty(turn)
            barriers.arrive_expecting(ring.full(turn), config.stage_bytes)
            tma.load(a_map, a_at, a_smem + a_slice * LINE_BYTES, ring.full(turn), seat.row)
            tma.load(b_map, b_at, b_smem + b_slice * LINE_BYTES, ring.full(turn), seat.column)
            turn += 1
