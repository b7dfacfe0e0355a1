"""The producer: one thread. CTAs that need the same tile each fetch a slice of it, for all of them."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import barriers, tma
from gemm_amax_kernels.arch.memory import LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Schedule, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import ATOM_BYTES, ATOM_ROWS, FP8_BLOCK
from gemm_amax_kernels.mainloop.dense import multiply, summaries
from gemm_amax_kernels.scheduler.grouped import notes
from gemm_amax_kernels.scheduler.work_tile import PersistentScheduler, WorkTile


class Maps(NamedTuple):
    a: TensorMap
    b: TensorMap
    a_scales: TensorMap | None
    b_scales: TensorMap | None


def _k_bytes(config: DenseConfig, sizes: Sizes) -> Int32:
    return sizes.k * (config.operand.bits // 8)


def describe(config: DenseConfig, a: Matrix, b: Matrix, sizes: Sizes, schedule: Schedule) -> Maps:
    sizes = sizes.as_one_matrix() if config.is_grouped else sizes
    sides = (
        (a, sizes.m, config.tile_m // schedule.cluster_n, config.a_atoms),
        (b, sizes.n, config.tile_n // schedule.cluster_m, config.b_atoms),
    )
    elements = [
        tma.describe(each.elements, (_k_bytes(config, sizes), rows, sizes.l), each.layout.strides, lines)
        for each, rows, lines, _ in sides
    ]
    scales = [
        tma.describe_scales(each.scales, FP8_BLOCK, rows, sizes, ATOM_BYTES, atoms) if atoms else None
        for each, rows, _, atoms in sides
    ]
    return Maps(*elements, *scales)


@cute.jit
def load_tiles(config: Constexpr[DenseConfig], maps: Maps, scheduler: PersistentScheduler) -> None:
    cluster_coord, state, index = scheduler.cluster_coord(), Int32(0), Int32(0)
    a_slice = cluster_coord.n * config.tile_m // scheduler.schedule.cluster_n
    b_slice = cluster_coord.m * config.tile_n // scheduler.schedule.cluster_m
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in range(first, end, stride):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        if cutlass.const_expr(config.have_scales):
            notes.send(config, index, tile if config.is_grouped else tile._replace(group=tile.batch))
        index += 1
        for k_tile in cutlass.range(tile.k_tiles, unroll=1):
            pipeline, k_byte = multiply.operand_pipeline(config), k_tile * LINE_BYTES
            a_smem, b_smem = multiply.stage(config, state)
            a_at, b_at = (k_byte, tile.m + a_slice, tile.batch), (k_byte, tile.n + b_slice, tile.batch)
            pipeline.wait_empty(state)
            barriers.arrive_expecting(pipeline.full(state), config.stage_bytes + config.scale_bytes)
            tma.load(maps.a, a_at, a_smem + a_slice * LINE_BYTES, pipeline.full(state), cluster_coord.row)
            tma.load(maps.b, b_at, b_smem + b_slice * LINE_BYTES, pipeline.full(state), cluster_coord.column)
            if cutlass.const_expr(config.have_scales):
                _load_scales(config, maps, tile, k_tile, state)
            state += 1
    if cutlass.const_expr(config.have_scales):
        notes.send_the_end(config, index)


def _load_scales(config: DenseConfig, maps: Maps, tile: WorkTile, k_tile: Int32, state: Int32) -> None:
    """The whole atoms that the tile's rows lie in. They are too small to be worth sharing."""
    pipeline = multiply.operand_pipeline(config)
    targets = summaries.stage_scales(config, pipeline.stage(state))
    for source, row, target in zip(maps[2:], (tile.m, tile.n), targets, strict=True):
        at = (k_tile * (ATOM_BYTES // tma.RUN_UNIT), Uint32(row) // ATOM_ROWS, tile.batch)
        tma.load_locally(source, at, target, pipeline.full(state))
