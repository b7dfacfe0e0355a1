"""Blackwell: one launch, on the operands as they are stored."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import Launches
from api_base.occupancy import resident_clusters
from gemm_amax._core import heuristics, layouts
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, Buffers, Problem
from gemm_amax._core.route import Route
from gemm_amax._core.validation import TILE_SIDES
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax_kernels.common.formats import BLOCKINGS, OUTPUTS, ceil_div
from gemm_amax_kernels.sm100.config import CTA_ROWS, MMA_K_BYTES, GemmConfig


def _config(problem: Problem, tile: tuple[int, int]) -> GemmConfig:
    return GemmConfig(problem.blocking, problem.epilogue.output, *tile, problem.a.k_major, problem.b.k_major)


class _WithClearPadding(NamedTuple):
    """An fp4 instruction spans several blocks.

    If K ends inside one, it reads scale padding, and zero times a NaN there would reach C.
    """

    plan: Plan
    blocks: int

    def run(self, tensors: Sequence[Any], number: float = 1.0, buffers: Sequence[Any] | None = None) -> None:
        given = Buffers(*tensors)
        sfa, sfb = (layouts.with_clear_padding(each, self.blocks) for each in (given.sfa, given.sfb))
        buffers = buffers and Buffers(*buffers)._replace(sfa=sfa.data_ptr(), sfb=sfb.data_ptr())
        self.plan.run(given._replace(sfa=sfa, sfb=sfb), number, buffers)


class Tcgen05(Route[Problem]):
    problem_type = Problem
    is_native = True

    def serves(self, problem: Problem) -> bool:
        return problem.a.blocking == problem.b.blocking

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        asked = problem.tiling.tile
        return [_config(problem, tile) for tile in ([asked] if asked else heuristics.SM100_TILES)]

    def all_kernels(self) -> list[KernelConfig]:
        return [
            GemmConfig(blocking, output, *tile, *majors)
            for blocking in BLOCKINGS
            for output in OUTPUTS
            if output.bits >= blocking.bits
            for tile in itertools.product(TILE_SIDES, TILE_SIDES)
            for majors in itertools.product((True, False) if blocking.bits == 8 else (True,), repeat=2)
        ]

    def plan(self, problem: Problem, device: Device) -> Plan:
        sizes, blocking, epilogue = problem.sizes, problem.blocking, problem.epilogue
        tile, cluster = heuristics.choose_sm100(sizes, problem.tiling)
        clusters = resident_clusters(device, cluster)
        schedule = heuristics.schedule(sizes, (CTA_ROWS, tile[1]), cluster, clusters)
        buffers = (AT.a, AT.b, AT.sfa, AT.sfb, AT.c, slots.amax(epilogue), slots.terms(epilogue))
        gemm = (_config(problem, tile), *buffers, sizes, *problem.layouts, problem.strides.c, schedule)
        plan = Launches(device, [gemm], cleared=AT.amax if epilogue.amax == Amax.FRESH else 0)
        blocks = ceil_div(sizes.k, blocking.size)
        blocks_per_mma = MMA_K_BYTES * 8 // blocking.bits // blocking.size
        return _WithClearPadding(plan, blocks) if blocks % blocks_per_mma else plan
