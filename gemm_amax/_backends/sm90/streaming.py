"""The exact route for few rows of A: B is read as it is stored, and decoded in registers."""

from collections.abc import Sequence
from typing import Any

from api_base import cache, workspace
from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax import _terms
from gemm_amax._backends.interface import Launch
from gemm_amax._backends.sm90 import costs
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms
from gemm_amax_kernels.common.arguments import Bytes, Strides
from gemm_amax_kernels.common.formats import BF16, BLOCKINGS, E2M1, E4M3, E5M2, F16, MXFP8, OUTPUTS, ceil_div
from gemm_amax_kernels.sm90.streaming.config import (
    STEP_K,
    TILE_TOKENS,
    ScaledWeights,
    StreamConfig,
    TokensConfig,
    Work,
)


def all_kernels() -> list[KernelConfig]:
    tokens = [TokensConfig(blocking, blocking.bits) for blocking in BLOCKINGS]
    tokens += [TokensConfig(number, bits) for number in (BF16, F16) for bits in (4, 8)]
    scaled = [ScaledWeights(blocking, E2M1 if blocking.bits == 4 else E4M3) for blocking in BLOCKINGS]
    gemms = [
        StreamConfig(kind, tile) for kind in (*scaled, ScaledWeights(MXFP8, E5M2)) for tile in TILE_TOKENS
    ]
    return [*tokens, *gemms]


def _weights(problem: Problem) -> ScaledWeights:
    return ScaledWeights(problem.blocking, problem.element(problem.b))


def _tokens(problem: Problem) -> TokensConfig:
    return TokensConfig(problem.plain_a or problem.blocking, problem.blocking.bits)


def _parts(problem: Problem) -> int:
    return 2 if problem.plain_a == F16 else 1


def _token_line(problem: Problem) -> Bytes:
    return Bytes(2 * ceil_div(problem.sizes.k, STEP_K) * STEP_K)


def kernels(problem: Problem) -> list[KernelConfig]:
    return [_tokens(problem), *(StreamConfig(_weights(problem), tile) for tile in TILE_TOKENS)]


def serves(problem: Problem) -> bool:
    return bool(problem.a.k_major and problem.b.k_major)


def _choose(problem: Problem, device: Device) -> costs.Streaming:
    rows = problem.sizes.m * _parts(problem)
    return costs.streaming(problem.sizes._replace(m=rows), device)


def estimate(problem: Problem, device: Device) -> float:
    m, n, k, _ = problem.sizes
    # With a tiny K, the padding of the tokens could outgrow the dense route's workspace.
    if problem.plain_a != F16 and m * _token_line(problem) > 2 * (m + n) * k:
        return float("inf")
    return _choose(problem, device).time


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    sizes, parts, line = problem.sizes, _parts(problem), _token_line(problem)
    choice = _choose(problem, device)
    token_strides = Strides(line, Bytes(sizes.m * parts * line))
    strides = token_strides, problem.b.strides, problem.c_strides
    work = Work(
        choice.splits,
        parts,
        0,
        OUTPUTS.index(problem.output),
        *strides,
    )
    make_tokens = cache.load(_tokens(problem), device.arch).bind(dlpack, sizes, problem.a)
    gemm = cache.load(StreamConfig(_weights(problem), choice.tile_tokens), device.arch).bind(
        dlpack, sizes, work
    )
    workspace_bytes = sizes.l * token_strides.batch

    def launch(tensors: Sequence[Any], stream: int, terms: Terms | None = None) -> None:
        a, b, sfa, sfb, c, amax = tensors
        tokens = workspace.allocate(workspace_bytes, stream)
        try:
            make_tokens((a, sfa, tokens, amax, int(fresh_amax)), stream)
            gemm((tokens, b, sfb, c, amax, _terms.as_argument(terms)), stream)
        finally:
            workspace.free(tokens)

    return launch
