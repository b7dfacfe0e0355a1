"""CPU tensors: the PyTorch reference."""

from collections.abc import Sequence

import torch

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax import _reference
from gemm_amax._backends.interface import Launch
from gemm_amax._problem import Problem, Tiling

NAME = "reference"
SUPPORT = "decoded"


def all_kernels() -> Sequence[KernelConfig]:
    return []


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    @torch.no_grad()
    def launch(tensors: Sequence[torch.Tensor], stream: int) -> None:
        a, b, sfa, sfb, c, amax = tensors
        product = _reference.multiply(a, b, sfa, sfb, problem.blocking)
        _reference.store(product, c, amax.zero_() if fresh_amax else amax)

    return launch
