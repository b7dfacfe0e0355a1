"""The producer: one thread. CTAs that need the same tile each fetch a slice of it, for all of them."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gemm_amax_kernels.arch import barriers, tma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Schedule, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.mainloop.dense import multiply
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, PersistentScheduler, WorkTile


class Maps(NamedTuple):
    a: TensorMap
    b: TensorMap


def _k_bytes(config: DenseConfig, sizes: Sizes) -> Int32:
    return sizes.k * (config.operand.bits // 8)


def describe(config: DenseConfig, a: Matrix, b: Matrix, sizes: Sizes, schedule: Schedule) -> Maps:
    def of(matrix: Matrix, rows: Int32, lines: Int32) -> TensorMap:
        return tma.describe(
            matrix.elements, (_k_bytes(config, sizes), rows, sizes.l), matrix.layout.strides, lines
        )

    return Maps(
        of(a, sizes.m, config.tile_m // schedule.cluster_n),
        of(b, sizes.n, config.tile_n // schedule.cluster_m),
    )


@cute.jit
def load_tiles(config: Constexpr[DenseConfig], maps: Maps, scheduler: PersistentScheduler) -> None:
    cluster_coord, state = scheduler.cluster_coord(), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in range(first, end, stride):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        for k_tile in cutlass.range(tile.k_tiles, unroll=1):
            multiply.operand_pipeline(config).wait_empty(state)
            load_stage(config, maps, cluster_coord, tile, k_tile, state)
            state += 1


def load_stage(
    config: DenseConfig, maps: Maps, cluster_coord: ClusterCoord, tile: WorkTile, k_tile: Int32, state: Int32
) -> None:
    """Into an empty one, which also expects any scales. A slice is all or a half, as CTAs are one or two."""
    pipeline, k_byte = multiply.operand_pipeline(config), k_tile * LINE_BYTES
    a_slice, b_slice = cluster_coord.n * (config.tile_m // 2), cluster_coord.m * (config.tile_n // 2)
    a_smem, b_smem = multiply.stage(config, state)
    a_at, b_at = (k_byte, tile.m + a_slice, tile.batch), (k_byte, tile.n + b_slice, tile.batch)
    barriers.arrive_expecting(pipeline.full(state), config.stage_bytes + config.scale_bytes)
    tma.load(maps.a, a_at, a_smem + a_slice * LINE_BYTES, pipeline.full(state), cluster_coord.row)
    tma.load(maps.b, b_at, b_smem + b_slice * LINE_BYTES, pipeline.full(state), cluster_coord.column)
