"""The producer: the dense kernel's, with the whole atoms of scales that the tile's rows lie in."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import tma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Schedule, Sizes
from gemm_amax_kernels.config.formats import ATOM_BYTES, ATOM_ROWS, FP8_BLOCK
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.mainloop.dense import load as dense
from gemm_amax_kernels.mainloop.dense.multiply import operand_pipeline
from gemm_amax_kernels.mainloop.scaled import summaries
from gemm_amax_kernels.scheduler.grouped import notes
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, WorkTile


class Maps(NamedTuple):
    a: TensorMap
    b: TensorMap
    a_scales: TensorMap
    b_scales: TensorMap


def describe(config: ScaledConfig, a: Matrix, b: Matrix, sizes: Sizes, schedule: Schedule) -> Maps:
    sizes = sizes.as_one_matrix() if config.is_grouped else sizes
    return Maps(
        *dense.describe(config, a, b, sizes, schedule),
        tma.describe_scales(a.scales, FP8_BLOCK, sizes.m, sizes, ATOM_BYTES, config.a_atoms),
        tma.describe_scales(b.scales, FP8_BLOCK, sizes.n, sizes, ATOM_BYTES, config.b_atoms),
    )


@cute.jit
def load_tiles(config: Constexpr[ScaledConfig], maps: Maps, cluster_coord: ClusterCoord) -> None:
    """The whole warp runs the loop, so that TMA finds its operands in uniform registers.

    On an H200 that gains 3% for the narrowest tile.
    """
    state, index = Int32(0), Int32(0)
    while notes.has_tile(config, index):
        tile = notes.take_uniform(config, index)
        for nth in cutlass.range(tile.k_tiles, unroll=1):
            operand_pipeline(config).wait_empty(state + nth)
            with cute.arch.elect_one():
                _load_stage(config, maps, cluster_coord, tile, tile.k_begin + nth, state + nth)
        state, index = state + tile.k_tiles, index + 1


def _load_stage(
    config: ScaledConfig, maps: Maps, cluster_coord: ClusterCoord, tile: WorkTile, k_tile: Int32, state: Int32
) -> None:
    """The scales are too small to be worth sharing."""
    dense.load_stage(config, dense.Maps(maps.a, maps.b), cluster_coord, tile, k_tile, state)
    pipeline = operand_pipeline(config)
    targets = summaries.stage_scales(config, pipeline.stage(state))
    for source, row, target in zip(maps[2:], (tile.m, tile.n), targets, strict=True):
        at = (k_tile * (ATOM_BYTES // tma.RUN_UNIT), Uint32(row) // ATOM_ROWS, tile.batch)
        tma.load_locally(source, at, target, pipeline.full(state))
