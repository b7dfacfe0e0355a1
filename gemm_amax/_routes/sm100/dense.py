"""Many rows: a persistent kernel, on the operands as they are stored."""

import itertools

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.occupancy import resident_clusters
from gemm_amax._core import heuristics
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Problem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._core.validation import TILE_SIDES
from gemm_amax._routes.sm100 import operands
from gemm_amax_kernels.config.formats import BLOCKINGS, MXFP8, OUTPUTS
from gemm_amax_kernels.config.passes import PaddingConfig
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS, GemmConfig


def _config(problem: Problem, tile: tuple[int, int]) -> GemmConfig:
    majors, padded = (problem.a.k_major, problem.b.k_major), "b" * operands.is_mixed(problem)
    return GemmConfig(operands.blocking(problem), problem.epilogue.output, *tile, *majors, padded)


class Tcgen05(Route[Problem]):
    problem_type = Problem
    is_native = True

    def serves(self, problem: Problem) -> bool:
        return operands.are_native(problem)

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        tiles = [problem.tiling.tile] if problem.tiling.tile else heuristics.SM100_TILES
        return [*operands.passes(problem), *(_config(problem, tile) for tile in tiles)]

    def all_kernels(self) -> list[KernelConfig]:
        of_one_width = [
            GemmConfig(blocking, output, tile_m, tile_n, a_k_major, b_k_major)
            for blocking in BLOCKINGS
            for output in OUTPUTS
            if output.bits >= blocking.bits
            for tile_m, tile_n in itertools.product(TILE_SIDES, TILE_SIDES)
            for a_k_major, b_k_major in itertools.product(
                (True, False) if blocking.bits == 8 else (True,), repeat=2
            )
        ]
        mixed = [
            GemmConfig(MXFP8, output, *tile, padded="b")
            for output in OUTPUTS
            if output.bits >= 8
            for tile in heuristics.SM100_TILES
        ]
        return [PaddingConfig(), *of_one_width, *mixed]

    def estimate(self, problem: Problem, device: Device) -> float:
        return 0.0 if operands.fit_tma(problem) else NEVER

    def plan(self, problem: Problem, device: Device) -> Plan:
        tile, cluster = heuristics.choose_sm100(problem.sizes, problem.tiling)
        if not (clusters := resident_clusters(device, cluster)):  # the heuristic's own always fit
            raise RuntimeError(
                f"{device} cannot run a cluster of {cluster}: choose a smaller cluster_shape_mn"
            )
        schedule = heuristics.schedule(problem.sizes, (CTA_ROWS, tile[1]), cluster, clusters)
        return operands.plan(problem, device, _config(problem, tile), problem.strides.c, schedule)
