"""Hopper: one launch decodes A and B into a bfloat16 workspace, and a second multiplies them."""

from collections.abc import Sequence

import torch

from api_base import cache, workspace
from api_base.checks import ALIGNMENT
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.occupancy import resident_clusters
from gemm_amax import _heuristics
from gemm_amax._backends.interface import Launch
from gemm_amax._problem import Problem, Tiling
from gemm_amax_kernels.common.arguments import Bytes, Strides
from gemm_amax_kernels.common.formats import BLOCKINGS, OUTPUTS, ceil_div
from gemm_amax_kernels.sm90.config import BF16_BYTES, DecodeConfig, GemmConfig

NAME = "sm90"
SUPPORT = "decoded"


def all_kernels() -> Sequence[KernelConfig]:
    gemms = [GemmConfig(output, tile_n) for output in OUTPUTS for _, tile_n in _heuristics.SM90_TILES]
    return [*map(DecodeConfig, BLOCKINGS), *gemms]


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    m, n, k, l = sizes = problem.sizes
    line = Bytes(ceil_div(k * BF16_BYTES, ALIGNMENT) * ALIGNMENT)
    a_strides, b_strides = Strides(line, Bytes(m * line)), Strides(line, Bytes(n * line))
    a_bytes, workspace_bytes = l * m * line, l * (m + n) * line

    tile, cluster = _heuristics.choose_sm90(sizes, tiling, device.sm_count)
    schedule = _heuristics.schedule(sizes, tile, cluster, resident_clusters(device, cluster))
    # Both tiles are loaded now, so that no later size has to wait for the compiler.
    gemms = {t: cache.load(GemmConfig(problem.output, t[1]), device.arch) for t in _heuristics.SM90_TILES}
    gemm = gemms[tile].bind(dlpack, sizes, a_strides, b_strides, problem.c_strides, schedule)
    decoder = cache.load(DecodeConfig(problem.blocking), device.arch)
    decode = decoder.bind(dlpack, sizes, problem.a, problem.b, a_strides, b_strides)

    def launch(tensors: Sequence[torch.Tensor], stream: int) -> None:
        a, b, sfa, sfb, c, amax = tensors
        a_decoded = workspace.allocate(workspace_bytes, stream)
        try:
            b_decoded = a_decoded + a_bytes
            decode((a, b, sfa, sfb, a_decoded, b_decoded, amax if fresh_amax else None), stream)
            gemm((a_decoded, b_decoded, c, amax), stream)
        finally:
            workspace.free(a_decoded)

    return launch
