"""The exact route for few rows of A: B is read as it is stored, and decoded in registers."""

import functools

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Operand, Problem, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import costs, rows
from gemm_amax_kernels.common.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.common.formats import BF16, BLOCKINGS, E2M1, E4M3, E5M2, F16, MXFP8, OUTPUTS, ceil_div
from gemm_amax_kernels.streaming.config import (
    STEP_K,
    TILE_TOKENS,
    ScaledWeights,
    StreamConfig,
    TokensConfig,
    Work,
)

_IN_TWO_PARTS = Operand(F16)
_LARGEST_WORKSPACE = 2**35  # the tokens kernel has a thread for each 16 bytes, and counts them in 31 bits


@functools.cache
def _stream(b: Operand, tile_tokens: int) -> StreamConfig:
    assert b.blocking
    return StreamConfig(ScaledWeights(b.blocking, b.number), tile_tokens)


def _tokens(problem: Problem) -> KernelConfig:
    if problem.a.rounded_to:
        return rows.config(problem.a)
    return TokensConfig(problem.a.blocking or problem.a.number, problem.blocking.bits)


def _parts(problem: Problem) -> int:
    return 2 if problem.a == _IN_TWO_PARTS else 1


def _token_line(problem: Problem) -> Bytes:
    return Bytes(2 * ceil_div(problem.sizes.k, STEP_K) * STEP_K)


def _rewrite(problem: Problem) -> rows.Rewritten:
    """`tokens` spreads even one row over many SMs, but it cannot quantize."""
    if problem.a.rounded_to:
        return rows.rewrite(problem, order=problem.blocking.bits)
    sizes, epilogue, line = problem.sizes, problem.epilogue, _token_line(problem)
    buffers = (AT.a, AT.sfa, WORKSPACE, *slots.amax_to_prepare(epilogue))
    launch = (_tokens(problem), *buffers, sizes, problem.a.layout(problem.strides.a))
    strides = Strides(line, Bytes(sizes.m * _parts(problem) * line))
    return rows.Rewritten(launch, strides, slots.terms(epilogue), sizes.l * strides.batch)


def _choose(problem: Problem, device: Device) -> costs.Streaming:
    m, n, k, l = problem.sizes
    return costs.streaming(Sizes(m * _parts(problem), n, k, l), device)


class Streaming(Route[Problem]):
    problem_type = Problem

    def serves(self, problem: Problem) -> bool:
        """Asking for a tile or a cluster shape is asking for the dense kernel."""
        return problem.a.k_major and problem.b.k_major and problem.tiling == Tiling()

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [_tokens(problem), *(_stream(problem.b, tile) for tile in TILE_TOKENS)]

    def all_kernels(self) -> list[KernelConfig]:
        tokens = [TokensConfig(blocking, blocking.bits) for blocking in BLOCKINGS]
        tokens += [TokensConfig(MXFP8, 4)]
        tokens += [TokensConfig(number, bits) for number in (BF16, F16) for bits in (4, 8)]
        scaled = [ScaledWeights(blocking, E2M1 if blocking.bits == 4 else E4M3) for blocking in BLOCKINGS]
        scaled += [ScaledWeights(MXFP8, E5M2)]
        return [*tokens, *(StreamConfig(kind, tile) for kind in scaled for tile in TILE_TOKENS)]

    def estimate(self, problem: Problem, device: Device) -> float:
        m, n, k, l = problem.sizes
        token_bytes = m * _token_line(problem)
        # With a tiny K, the padding of the tokens could outgrow the dense route's workspace.
        is_wasteful = problem.a != _IN_TWO_PARTS and token_bytes > 2 * (m + n) * k
        return NEVER if is_wasteful or l * token_bytes > _LARGEST_WORKSPACE else _choose(problem, device).time

    def plan(self, problem: Problem, device: Device) -> Plan:
        sizes, strides, epilogue = problem.sizes, problem.strides, problem.epilogue
        first, token_strides, terms, workspace_bytes = _rewrite(problem)
        _, tile, splits = _choose(problem, device)
        work = Work(
            splits, _parts(problem), 0, OUTPUTS.index(epilogue.output), token_strides, strides.b, strides.c
        )
        gemm = (
            _stream(problem.b, tile),
            WORKSPACE,
            AT.b,
            AT.sfb,
            AT.c,
            slots.amax(epilogue),
            terms,
            sizes,
            work,
        )
        return Launches(device, [first, gemm], workspace_bytes)
