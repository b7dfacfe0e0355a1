"""The producer: one thread. CTAs that need the same tile each fetch a slice of it, for all of them."""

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
from gemm_amax_kernels.scheduler.static import StaticScheduler


def _k_bytes(config: DenseConfig, sizes: Sizes) -> Int32:
    return sizes.k * (config.operand.bits // 8)


def count_k_tiles(config: DenseConfig, sizes: Sizes) -> Int32:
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
def load_tiles(
    config: Constexpr[DenseConfig], a_map: TensorMap, b_map: TensorMap, scheduler: StaticScheduler
) -> None:
    cluster_coord, state = scheduler.cluster_coord(), Int32(0)
    a_slice = cluster_coord.n * config.tile_m // scheduler.schedule.cluster_n
    b_slice = cluster_coord.m * config.tile_n // scheduler.schedule.cluster_m
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in range(first, end, stride):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        for k_byte in cutlass.range(
            0, count_k_tiles(config, scheduler.sizes) * LINE_BYTES, LINE_BYTES, unroll=1
        ):
            pipeline = multiply.operand_pipeline(config)
            a_smem, b_smem = multiply.stage(config, state)
            a_at, b_at = (k_byte, tile.m + a_slice, tile.batch), (k_byte, tile.n + b_slice, tile.batch)
            pipeline.wait_empty(state)
            barriers.arrive_expecting(pipeline.full(state), config.stage_bytes)
            tma.load(a_map, a_at, a_smem + a_slice * LINE_BYTES, pipeline.full(state), cluster_coord.row)
            tma.load(b_map, b_at, b_smem + b_slice * LINE_BYTES, pipeline.full(state), cluster_coord.column)
            state += 1
