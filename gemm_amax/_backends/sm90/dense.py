"""The exact route for large products: decode into a bfloat16 workspace, then multiply."""

from collections.abc import Callable, Sequence
from typing import Any

from api_base import cache, workspace
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.occupancy import resident_clusters
from api_base.tensors import padded_line
from gemm_amax import _heuristics, _terms
from gemm_amax._backends.interface import Launch
from gemm_amax._backends.sm90 import costs
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms
from gemm_amax_kernels.common.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.common.formats import BF16, BLOCKINGS, OUTPUTS, Number
from gemm_amax_kernels.sm90.dense.config import BF16_BYTES, DecodeConfig, GemmConfig


def _gemms(output: Number) -> list[KernelConfig]:
    return [GemmConfig(output, tile_n) for _, tile_n in _heuristics.SM90_TILES]


def all_kernels() -> list[KernelConfig]:
    return [*map(DecodeConfig, BLOCKINGS), *(config for output in OUTPUTS for config in _gemms(output))]


def kernels(problem: Problem) -> list[KernelConfig]:
    return [DecodeConfig(problem.blocking), *_gemms(problem.output)]


def serves(problem: Problem) -> bool:
    return problem.plain_a in (None, BF16)


def estimate(problem: Problem, device: Device) -> float:
    rows = problem.sizes.n + (0 if problem.plain_a else problem.sizes.m)
    return costs.dense(problem.sizes, rows, problem.blocking.bits, BF16_BYTES, Tiling(), device.sm_count)


def bind_gemm(
    sizes: Sizes,
    operand: Number,
    output: Number,
    strides: Sequence[Strides],
    tiling: Tiling,
    device: Device,
    dlpack: bool,
) -> Callable[[Sequence[Any], int], None]:
    """`strides` are those of A, B and C."""
    tile, cluster = _heuristics.choose_sm90(sizes, tiling, device.sm_count)
    schedule = _heuristics.schedule(sizes, tile, cluster, resident_clusters(device, cluster))
    return cache.load(GemmConfig(output, tile[1], operand), device.arch).bind(
        dlpack, sizes, *strides, schedule
    )


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    m, n, k, l = problem.sizes
    decoded_m = 0 if problem.plain_a else m
    line = Bytes(padded_line(k * BF16_BYTES))
    a_strides = problem.a.strides if problem.plain_a else Strides(line, Bytes(m * line))
    strides = a_strides, Strides(line, Bytes(n * line))
    a_bytes, workspace_bytes = l * decoded_m * line, l * (decoded_m + n) * line
    decoder = cache.load(DecodeConfig(problem.blocking), device.arch)
    decode = decoder.bind(dlpack, problem.sizes._replace(m=decoded_m), problem.a, problem.b, *strides)
    gemm = bind_gemm(
        problem.sizes, BF16, problem.output, (*strides, problem.c_strides), tiling, device, dlpack
    )

    def launch(tensors: Sequence[Any], stream: int, terms: Terms | None = None) -> None:
        a, b, sfa, sfb, c, amax = tensors
        a_decoded = workspace.allocate(workspace_bytes, stream)
        try:
            b_decoded = a_decoded + a_bytes
            decode((a, b, sfa, sfb, a_decoded, b_decoded, amax, int(fresh_amax)), stream)
            gemm(
                (a_decoded if a_bytes else a, b_decoded, None, None, c, amax, _terms.as_argument(terms)),
                stream,
            )
        finally:
            workspace.free(a_decoded)

    return launch
