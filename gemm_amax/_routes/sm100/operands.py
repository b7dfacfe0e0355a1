"""Which operands tcgen05 takes, and what has to be done to some of them first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from gemm_amax._core import layouts
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, Buffers, GroupedProblem, Problem
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax_kernels.config.formats import ATOM_BYTES, MXFP4, MXFP8, Blocking, ceil_div
from gemm_amax_kernels.config.passes import PaddingConfig
from gemm_amax_kernels.config.tcgen05 import MMA_K_BYTES, PADDED_ALIGNMENT, STAGE_K_BYTES, Atoms

_WEIGHTS = Buffers._fields.index("b")


def is_mixed(problem: Problem | GroupedProblem) -> bool:
    return (problem.a.blocking, problem.b.blocking) == (MXFP8, MXFP4)


def are_native(problem: Problem | GroupedProblem) -> bool:
    return problem.a.blocking == problem.b.blocking or is_mixed(problem)


def blocking(problem: Problem | GroupedProblem) -> Blocking:
    """The instruction's."""
    assert problem.a.blocking
    return problem.a.blocking


def fit_tma(problem: Problem | GroupedProblem) -> bool:
    """It pads fp4 only in whole lines of a box, each of which starts aligned. The last one ends at K."""
    k = problem.sizes.k
    return not is_mixed(problem) or (k >= STAGE_K_BYTES and k % (2 * PADDED_ALIGNMENT) == 0)


def ends_inside_an_mma(problem: Problem | GroupedProblem) -> bool:
    _, bits, _, size = blocking(problem)
    return ceil_div(problem.sizes.k, size) % (MMA_K_BYTES * 8 // bits // size) != 0


class _WithAlignedWeights(NamedTuple):
    """Everything else asks for only 16 bytes."""

    plan: Plan

    def run(self, tensors: Sequence[Any], number: float = 1.0, buffers: Sequence[Any] | None = None) -> None:
        if tensors[_WEIGHTS].data_ptr() % PADDED_ALIGNMENT:
            tensors, buffers = (
                [*tensors[:_WEIGHTS], tensors[_WEIGHTS].clone(), *tensors[_WEIGHTS + 1 :]],
                None,
            )
        self.plan.run(tensors, number, buffers)


def aligning(problem: Problem | GroupedProblem, plan: Plan) -> Plan:
    return _WithAlignedWeights(plan) if is_mixed(problem) else plan


def passes(problem: Problem) -> list[KernelConfig]:
    return [PaddingConfig()] if blocking(problem).bits == 4 else []


def plan(problem: Problem, device: Device, config: KernelConfig, *arguments: Any) -> Plan:
    """For a launcher that takes the buffers, the terms, the sizes, the layouts, and then `arguments`."""
    (m, n, k, l), epilogue = problem.sizes, problem.epilogue

    def product(sfa: int, sfb: int) -> Launch:
        buffers = (AT.a, AT.b, sfa, sfb, AT.c, slots.amax(epilogue), slots.terms(epilogue))
        return config, *buffers, problem.sizes, *problem.layouts, *arguments

    if not ends_inside_an_mma(problem):
        cleared = AT.amax if epilogue.amax == Amax.FRESH else 0
        return aligning(problem, Launches(device, [product(AT.sfa, AT.sfb)], cleared=cleared))
    blocks = ceil_div(k, blocking(problem).size)
    a_bytes, b_bytes = (layouts.blocked_bytes(l, rows, blocks) for rows in (m, n))
    atoms = Atoms(a_bytes // ATOM_BYTES, b_bytes // ATOM_BYTES, blocks)
    clearing = (PaddingConfig(), AT.sfa, AT.sfb, WORKSPACE, *slots.amax_to_prepare(epilogue), atoms)
    return Launches(device, [clearing, product(WORKSPACE, WORKSPACE + a_bytes)], a_bytes + b_bytes)
