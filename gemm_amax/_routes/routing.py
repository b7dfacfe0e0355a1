"""Around a layer's two products, on any supported GPU: one or two launches before them, and one after.

In training there is one between them too.
"""

from collections.abc import Iterator

from api_base import launches
from api_base.device import Device
from api_base.launches import Launches
from api_base.tensors import ALIGNMENT
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import (
    ACTIVATED_TYPES,
    ANY,
    ActivateProblem,
    AnyProblem,
    CombineProblem,
    ScatterProblem,
)
from gemm_amax._core.route import Untimed
from gemm_amax_kernels.config.formats import F32, WIDE, ceil_div
from gemm_amax_kernels.routing.config import (
    FEW_CHOICES,
    THREADS,
    ActivateConfig,
    Activated,
    Choices,
    RoutingConfig,
    Rows,
)

_SORT, _SCATTER, _DEAL = map(RoutingConfig, ("sort", "scatter", "deal"))
_COMBINES = {number: RoutingConfig("combine", number) for number in WIDE}
_LARGEST_COUNT = 2**30  # of choices, of chunks in a row, and of CTAs. The kernels add to them in 31 bits.


def _rows(problem: ScatterProblem | CombineProblem) -> Rows:
    tokens, k, row_bytes = problem.sizes[:3]
    return Rows(tokens, k, row_bytes // ALIGNMENT)


def _fits(problem: ScatterProblem | CombineProblem) -> bool:
    tokens, k, chunks = _rows(problem)
    is_small = max(tokens * k, chunks, tokens * ceil_div(chunks, THREADS)) <= _LARGEST_COUNT
    return is_small and problem.sizes[2] % ALIGNMENT == 0


def _plan_scatter(problem: ScatterProblem, device: Device) -> Plan:
    (x, index, rows, ends, positions, *counts), (tokens, k, _, experts) = launches.addresses(7), problem.sizes
    own_tokens, total = counts if problem.has_a_bound else (tokens, tokens * k)
    choices, shape = Choices(total, experts, problem.index_bytes), _rows(problem)._replace(tokens=own_tokens)
    if tokens * k <= FEW_CHOICES and experts * FEW_CHOICES <= _LARGEST_COUNT:
        return Launches(device, [(_DEAL, x, index, rows, ends, positions, choices, shape)])
    sort = (_SORT, index, ends, positions, choices)
    return Launches(device, [sort, (_SCATTER, x, positions, rows, shape)])


def _plan_combine(problem: CombineProblem, device: Device) -> Plan:
    types = WIDE.index(problem.weight), WIDE.index(problem.output)
    *buffers, tokens = launches.addresses(5)
    shape = _rows(problem)._replace(tokens=tokens) if problem.has_a_bound else _rows(problem)
    arguments = (*buffers, shape, *types, int(problem.follows_a_product))
    return Launches(device, [(_COMBINES[problem.rows], *arguments)])


def scatters(kind: ScatterProblem) -> list[Untimed]:
    return [Untimed("scatter", _plan_scatter, [_SORT, _SCATTER, _DEAL], fits=_fits)]


def combines(kind: CombineProblem) -> list[Untimed]:
    return [Untimed("combine", _plan_combine, [_COMBINES[kind.rows]], fits=_fits)]


def activations(kind: ActivateProblem) -> list[Untimed]:
    config = ActivateConfig(kind.values, kind.results, kind.is_backward)

    def fits(problem: ActivateProblem) -> bool:
        return max(problem.sizes) <= _LARGEST_COUNT and problem.sizes[1] % ALIGNMENT == 0

    def plan(problem: ActivateProblem, device: Device) -> Plan:
        (choices, row_bytes), buffers = problem.sizes, launches.addresses(6 if problem.is_backward else 4)
        rows = Activated(choices, row_bytes // ALIGNMENT, WIDE.index(problem.weight), *buffers)
        return Launches(device, [(config, rows, problem.activation)])

    return [Untimed("activate", plan, [config], fits=fits)]


def kinds() -> Iterator[AnyProblem]:
    """One for each that has kernels of its own."""
    yield ScatterProblem(ANY, None, 4)
    yield from (CombineProblem(ANY, None, rows, F32, F32) for rows in WIDE)
    for is_backward in (False, True):
        yield from (ActivateProblem(ANY, None, *types, is_backward) for types in ACTIVATED_TYPES)
