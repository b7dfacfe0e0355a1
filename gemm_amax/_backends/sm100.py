"""Blackwell: one launch, on the operands as they are stored."""

import itertools
from collections.abc import Sequence

import torch

from api_base import cache
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.occupancy import resident_clusters
from gemm_amax import _heuristics, _scales, _terms
from gemm_amax._backends.interface import Launch
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms
from gemm_amax._validation import TILE_SIDES
from gemm_amax_kernels.common.formats import BLOCKINGS, OUTPUTS, ceil_div
from gemm_amax_kernels.sm100.config import CTA_ROWS, MMA_K_BYTES, GemmConfig

NAME = "sm100"
SUPPORT = "native"
TAKES_PLAIN_A = False


def all_kernels() -> Sequence[KernelConfig]:
    return [
        GemmConfig(blocking, output, *tile, *majors)
        for blocking in BLOCKINGS
        for output in OUTPUTS
        if output.bits >= blocking.bits
        for tile in itertools.product(TILE_SIDES, TILE_SIDES)
        for majors in itertools.product((True, False) if blocking.bits == 8 else (True,), repeat=2)
    ]


def _config(problem: Problem, tile: tuple[int, int]) -> GemmConfig:
    return GemmConfig(
        problem.blocking, problem.output, *tile, bool(problem.a.k_major), bool(problem.b.k_major)
    )


def kernels(problem: Problem, tiling: Tiling) -> Sequence[KernelConfig]:
    return [_config(problem, tile) for tile in ([tiling.tile] if tiling.tile else _heuristics.SM100_TILES)]


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    sizes, blocking = problem.sizes, problem.blocking
    tile, cluster = _heuristics.choose_sm100(sizes, tiling)
    schedule = _heuristics.schedule(sizes, (CTA_ROWS, tile[1]), cluster, resident_clusters(device, cluster))
    kernel = cache.load(_config(problem, tile), device.arch)
    gemm = kernel.bind(dlpack, sizes, problem.a, problem.b, problem.c_strides, schedule)
    # An fp4 instruction spans several blocks. If K ends inside one, it reads scale padding, and zero times
    # a NaN there would reach C.
    blocks = ceil_div(sizes.k, blocking.size)
    reads_padding = blocks % (MMA_K_BYTES * 8 // blocking.bits // blocking.size) != 0

    def launch(tensors: Sequence[torch.Tensor], stream: int, terms: Terms | None = None) -> None:
        a, b, sfa, sfb, c, amax = tensors
        if reads_padding:
            sfa, sfb = _scales.with_clear_padding(sfa, blocks), _scales.with_clear_padding(sfb, blocks)
        if fresh_amax:
            amax.zero_()
        gemm((a, b, sfa, sfb, c, amax, _terms.as_argument(terms)), stream)

    return launch
