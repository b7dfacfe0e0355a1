"""The PyTorch reference: for CPU tensors, and for products with nothing to multiply."""

from collections.abc import Sequence

import torch

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax import _reference
from gemm_amax._backends.interface import Launch
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms

NAME = "reference"
SUPPORT = "decoded"
TAKES_PLAIN_A = True


def all_kernels() -> Sequence[KernelConfig]:
    return []


def kernels(problem: Problem, tiling: Tiling) -> Sequence[KernelConfig]:
    return []


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    @torch.no_grad()
    def launch(tensors: Sequence[torch.Tensor], stream: int, terms: Terms | None = None) -> None:
        a, b, sfa, sfb, c, amax = tensors
        m, n, _, l = problem.sizes
        sums = amax.new_zeros(l, m, n) if 0 in problem.sizes else _reference.multiply(problem, a, b, sfa, sfb)
        _reference.store(
            problem, terms.apply(sums) if terms else sums, c, amax.zero_() if fresh_amax else amax
        )

    return launch
