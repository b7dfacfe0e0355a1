"""Around a layer's two products, on any supported GPU: one or two launches before them, and one after."""

from api_base import launches
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import Launches
from api_base.tensors import ALIGNMENT
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import CombineProblem, ScatterProblem
from gemm_amax._core.route import NEVER, Route
from gemm_amax_kernels.config.formats import BF16, F32, WIDE, ceil_div
from gemm_amax_kernels.routing.config import FEW_CHOICES, THREADS, Choices, RoutingConfig, Rows

_SORT, _SCATTER, _DEAL = map(RoutingConfig, ("sort", "scatter", "deal"))
_COMBINES = {number: RoutingConfig("combine", number) for number in (BF16, F32)}
_LARGEST_COUNT = 2**30  # of choices, of chunks in a row, and of CTAs. The kernels add to them in 31 bits.


def _rows(problem: ScatterProblem | CombineProblem) -> Rows:
    tokens, k, row_bytes = problem.sizes[:3]
    return Rows(tokens, k, row_bytes // ALIGNMENT)


def _estimate(problem: ScatterProblem | CombineProblem) -> float:
    tokens, k, chunks = _rows(problem)
    fits = max(tokens * k, chunks, tokens * ceil_div(chunks, THREADS)) <= _LARGEST_COUNT
    return 0.0 if fits and problem.sizes[2] % ALIGNMENT == 0 else NEVER


class Scatter(Route[ScatterProblem]):
    problem_type = ScatterProblem

    def kernels(self, problem: ScatterProblem) -> list[KernelConfig]:
        return self.all_kernels()

    def all_kernels(self) -> list[KernelConfig]:
        return [_SORT, _SCATTER, _DEAL]

    def estimate(self, problem: ScatterProblem, device: Device) -> float:
        return _estimate(problem)

    def plan(self, problem: ScatterProblem, device: Device) -> Plan:
        (x, index, rows, ends, positions), (tokens, k, _, experts) = launches.addresses(5), problem.sizes
        choices = Choices(tokens * k, experts, problem.index_bytes)
        if choices.total <= FEW_CHOICES and experts * FEW_CHOICES <= _LARGEST_COUNT:
            return Launches(device, [(_DEAL, x, index, rows, ends, positions, choices, _rows(problem))])
        sort = (_SORT, index, ends, positions, choices)
        return Launches(device, [sort, (_SCATTER, x, positions, rows, _rows(problem))])


class Combine(Route[CombineProblem]):
    problem_type = CombineProblem

    def kernels(self, problem: CombineProblem) -> list[KernelConfig]:
        return [_COMBINES[problem.rows]]

    def all_kernels(self) -> list[KernelConfig]:
        return list(_COMBINES.values())

    def estimate(self, problem: CombineProblem, device: Device) -> float:
        return _estimate(problem)

    def plan(self, problem: CombineProblem, device: Device) -> Plan:
        types = WIDE.index(problem.weight), WIDE.index(problem.output)
        arguments = (*launches.addresses(4), _rows(problem), *types, int(problem.follows_a_product))
        return Launches(device, [(_COMBINES[problem.rows], *arguments)])
