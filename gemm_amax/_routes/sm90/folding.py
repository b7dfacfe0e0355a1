"""`precision="fast"` for very many rows: fold both operands into an e4m3 workspace, and multiply those."""

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from gemm_amax._core import layouts
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Operand, Problem, ProductStrides, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT, NULL
from gemm_amax._routes.sm90 import costs, dense, rows
from gemm_amax_kernels.config.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.config.dense import GemmConfig
from gemm_amax_kernels.config.formats import E2M1, E4M3, OUTPUTS, ceil_div
from gemm_amax_kernels.config.passes import NO_TILES
from gemm_amax_kernels.config.rows import NATURAL_ORDER, BothConfig, RowsArguments, RowsOutput

_TILE = (128, 256)
TILING = Tiling(_TILE)
SLAB_BYTES = 64 * 2**20  # of folded weights at a time, if the problem is frugal


def _slab_rows(problem: Problem) -> int:
    """As few slabs as fit, and of about one size. Each is whole tiles."""
    _, n, k, l = problem.sizes
    if not problem.frugal or l > 1:
        return n
    tiles, fitting = ceil_div(n, _TILE[1]), max(SLAB_BYTES // (k * _TILE[1]), 1)
    return min(ceil_div(tiles, ceil_div(tiles, fitting)) * _TILE[1], n)


def _both(a: Operand, b: Operand) -> BothConfig:
    return BothConfig(rows.config(a, E4M3), rows.config(b, E4M3))


def _is_one_pass(problem: Problem) -> bool:
    return problem.a.blocking is not None and not problem.frugal


def passes(problem: Problem) -> list[KernelConfig]:
    both = _both(problem.a, problem.b)
    return [both] if _is_one_pass(problem) else [both.a, both.b]


def fold_weights(
    problem: Problem, before: list[Launch], first: int, count: int, target: RowsOutput, device: Device
) -> list[Launch]:
    """`before`, and then the pass over these rows of B. It joins the pass over A if it can."""
    m, n, k, l = problem.sizes
    scales = AT.sfb + layouts.blocked_bytes(1, first, k // problem.blocking.size)
    elements, kernel = AT.b + first * problem.strides.b.line, rows.config(problem.b, E4M3)
    job = RowsArguments(elements, scales, NULL, Sizes(count, n, k, l), problem.layouts[1], target)
    if not _is_one_pass(problem):
        return [*before, (kernel, job, NULL, 0, kernel.spread(l * count, k, None), NO_TILES)]
    ((_, a_job, *amax, _, _),) = before
    return [(_both(problem.a, problem.b), a_job, job, *amax, kernel.spread(l * (m + n), k, device.sm_count))]


class Folding(Route[Problem]):
    problem_type = Problem
    takes_a_bound = True

    def serves(self, problem: Problem) -> bool:
        return (
            problem.fast
            and problem.a in rows.sources(rows.FOLDABLE)
            and problem.b in rows.stored(rows.FOLDABLE)
        )

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [*passes(problem), GemmConfig(problem.epilogue.output, _TILE[1], E4M3)]

    def all_kernels(self) -> list[KernelConfig]:
        gemms = [GemmConfig(output, _TILE[1], E4M3) for output in OUTPUTS if output != E2M1]
        fp8, fp4 = rows.stored(rows.FOLDABLE)
        pairs = [_both(fp8, fp8), _both(fp8, fp4), _both(fp4, fp4)]
        return [*(rows.config(source, E4M3) for source in rows.sources(rows.FOLDABLE)), *pairs, *gemms]

    def estimate(self, problem: Problem, device: Device) -> float:
        m, n, k, l = problem.sizes
        if l * (m + n) > rows.LARGEST_COUNT:
            return NEVER
        slab = _slab_rows(problem)
        each = costs.dense(Sizes(m, slab, k, l), slab, problem.blocking.bits, 1, TILING, device.sm_count)
        return costs.rewriting(l * m * k * (problem.a.number.bits + 8)) + each * n / slab

    def plan(self, problem: Problem, device: Device) -> Plan:
        m, n, k, l = problem.sizes
        launches, tokens, a_strides, terms, used = rows.rewrite(problem, NATURAL_ORDER, E4M3, device.sm_count)
        line, slab, epilogue = a_strides.line, _slab_rows(problem), problem.epilogue
        target = RowsOutput(WORKSPACE + used, WORKSPACE + used + l * slab * line, NATURAL_ORDER)
        for first in range(0, n, slab):
            count, c = min(slab, n - first), AT.c + first * epilogue.output.bits // 8
            buffers = (tokens, *target[:2], c, slots.amax(epilogue), slots.from_column(terms, first))
            strides = ProductStrides(a_strides, Strides(line, Bytes(count * line)), problem.strides.c)
            shape = (Sizes(m, count, k, l), strides, TILING)
            launches = [
                *fold_weights(problem, launches, first, count, target, device),
                dense.gemm_launch((E4M3, epilogue.output), buffers, *shape, device, slots.sizes(problem).m),
            ]
        return Launches(device, launches, used + l * slab * (line + 4))
