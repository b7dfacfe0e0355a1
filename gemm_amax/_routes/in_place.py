"""The streaming kernel in one launch, for very few rows of a bfloat16 A. It reorders them on the way."""

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, Operand, Problem, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import costs, rows, wide, wide_costs
from gemm_amax_kernels.config.formats import FORMATS, OUTPUTS
from gemm_amax_kernels.config.narrow import IN_PLACE_TILE_TOKENS, ScaledWeights, StreamConfig, Work

_WEIGHTS = rows.stored(tuple(FORMATS.values()))
_MOST_ROWS = IN_PLACE_TILE_TOKENS[-1]


def _choose(problem: Problem, device: Device) -> costs.Streaming:
    return costs.streaming(problem.sizes, device, costs.REORDERING * problem.sizes.m, _MOST_ROWS)


class StreamingInPlace(Route[Problem]):
    problem_type = Problem
    takes_a_bound = True

    def __init__(self, portable: bool = False) -> None:
        self._portable = portable

    def _gemm(self, b: Operand, tile_tokens: int) -> KernelConfig:
        assert b.blocking
        weights = ScaledWeights(b.blocking, b.number)
        return StreamConfig(weights, tile_tokens, portable=self._portable, in_place=True)

    def serves(self, problem: Problem) -> bool:
        return problem.a == wide.IN_PLACE and problem.b in _WEIGHTS and problem.tiling == Tiling()

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [self._gemm(problem.b, tile) for tile in IN_PLACE_TILE_TOKENS]

    def all_kernels(self) -> list[KernelConfig]:
        return [self._gemm(b, tile) for b in _WEIGHTS for tile in IN_PLACE_TILE_TOKENS]

    def estimate(self, problem: Problem, device: Device) -> float:
        if problem.sizes.m > _MOST_ROWS:
            return NEVER
        clearing = wide_costs.CLEARING if problem.epilogue.amax == Amax.FRESH else 0.0
        return _choose(problem, device).time - costs.SPARED_LAUNCH + clearing

    def plan(self, problem: Problem, device: Device) -> Plan:
        strides, epilogue = problem.strides, problem.epilogue
        _, tile, splits = _choose(problem, device)
        work = Work(splits, 1, 0, OUTPUTS.index(epilogue.output), strides.a, strides.b, strides.c)
        buffers = (AT.a, AT.b, AT.sfb, AT.c, slots.amax(epilogue))
        gemm = (self._gemm(problem.b, tile), *buffers, slots.terms(epilogue), slots.sizes(problem), work)
        return Launches(device, [gemm], cleared=AT.amax if epilogue.amax == Amax.FRESH else 0)
