"""The producer: one thread, which has TMA fill each stage with a k-tile of both operands and their scales."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, tma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS, Blocking
from gemm_amax_kernels.config.sm120 import Sm120Config
from gemm_amax_kernels.mainloop.sm120 import shared
from gemm_amax_kernels.scheduler.work_tile import PersistentScheduler, WorkTile


class Maps(NamedTuple):
    """In the order of a `Stage`."""

    a: TensorMap
    b: TensorMap
    a_scales: TensorMap
    b_scales: TensorMap


def describe(config: Sm120Config, a: Matrix, b: Matrix, sizes: Sizes) -> Maps:
    sizes = sizes.as_one_matrix() if config.is_grouped else sizes

    def of_elements(matrix: Matrix, blocking: Blocking, rows: Int32, lines: int) -> TensorMap:
        extents = (Int64(sizes.k) * blocking.bits // 8, rows, sizes.l)
        return tma.describe(
            matrix.elements, extents, matrix.layout.strides, lines, config.line_bytes(blocking)
        )

    return Maps(
        of_elements(a, config.a, sizes.m, config.tile_m),
        of_elements(b, config.b, sizes.n, config.tile_n),
        tma.describe_scales(a.scales, config.a, sizes.m, sizes, config.strip_bytes, config.a_strips),
        tma.describe_scales(b.scales, config.b, sizes.n, sizes, config.strip_bytes),
    )


@cute.jit
def load_tiles(config: Constexpr[Sm120Config], maps: Maps, scheduler: PersistentScheduler) -> None:
    cluster_coord, state = scheduler.cluster_coord(), Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for index in cutlass.range(first, end, stride, unroll=1):
        tile = scheduler.tile(config, cluster_coord, index)
        for k_tile in cutlass.range(tile.k_tiles, unroll=1):
            _load_stage(config, maps, tile, k_tile, state)
            state += 1


def _load_stage(config: Sm120Config, maps: Maps, tile: WorkTile, k_tile: Int32, state: Int32) -> None:
    pipeline, scale_unit = shared.pipeline(config), k_tile * (config.strip_bytes // tma.RUN_UNIT)
    corners = (
        (k_tile * config.line_bytes(config.a), tile.m),
        (k_tile * config.line_bytes(config.b), tile.n),
        (scale_unit, Uint32(tile.m) // ATOM_ROWS),
        (scale_unit, Uint32(tile.n) // ATOM_ROWS),
    )
    pipeline.wait_empty(state)
    barriers.arrive_expecting(pipeline.full(state), config.stage_bytes + config.scale_bytes)
    for source, corner, target in zip(maps, corners, shared.stage(config, state), strict=True):
        tma.load_locally(source, (*corner, tile.batch), target, pipeline.full(state))
