"""The route of `precision="fast"`: fold MX scales into an e4m3 workspace, then use the FP8 tensor cores."""

from collections.abc import Sequence
from typing import Any

from api_base import cache, workspace
from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax import _terms
from gemm_amax._backends.interface import Launch
from gemm_amax._backends.sm90 import costs, dense
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms
from gemm_amax_kernels.common.arguments import Bytes, Strides
from gemm_amax_kernels.common.formats import E2M1, E4M3, MXFP4, MXFP8, OUTPUTS
from gemm_amax_kernels.sm90.dense.config import FoldConfig, GemmConfig

_BLOCKINGS = (MXFP8, MXFP4)
_TILE = (128, 256)
_ROW_SCALE_BYTES = 4


def all_kernels() -> list[KernelConfig]:
    gemms = [GemmConfig(output, _TILE[1], E4M3) for output in OUTPUTS if output != E2M1]
    return [*map(FoldConfig, _BLOCKINGS), *gemms]


def kernels(problem: Problem) -> list[KernelConfig]:
    return [FoldConfig(problem.blocking), GemmConfig(problem.output, _TILE[1], E4M3)]


def serves(problem: Problem) -> bool:
    """Folding e5m2 into e4m3 would lose the range it was chosen for."""
    is_e5m2 = problem.a.is_e5m2 or problem.b.is_e5m2
    return problem.fast and problem.blocking in _BLOCKINGS and not is_e5m2 and not problem.plain_a


def estimate(problem: Problem, device: Device) -> float:
    sizes = problem.sizes
    return costs.dense(sizes, sizes.m + sizes.n, problem.blocking.bits, 1, Tiling(_TILE), device.sm_count)


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    m, n, k, l = problem.sizes
    strides = Strides(Bytes(k), Bytes(m * k)), Strides(Bytes(k), Bytes(n * k)), problem.c_strides
    # A, B, the scales of A's rows, the scales of B's rows.
    offsets = [0, l * m * k, l * (m + n) * k, l * (m + n) * k + l * m * _ROW_SCALE_BYTES]
    workspace_bytes = l * (m + n) * (k + _ROW_SCALE_BYTES)
    fold = cache.load(FoldConfig(problem.blocking), device.arch).bind(
        dlpack, problem.sizes, problem.a, problem.b
    )
    gemm = dense.bind_gemm(
        problem.sizes, E4M3, problem.output, strides, Tiling(_TILE, tiling.cluster), device, dlpack
    )

    def launch(tensors: Sequence[Any], stream: int, terms: Terms | None = None) -> None:
        a, b, sfa, sfb, c, amax = tensors
        start = workspace.allocate(workspace_bytes, stream)
        try:
            folded = [start + offset for offset in offsets]
            fold((a, b, sfa, sfb, *folded, amax, int(fresh_amax)), stream)
            gemm((*folded, c, amax, _terms.as_argument(terms)), stream)
        finally:
            workspace.free(start)

    return launch
