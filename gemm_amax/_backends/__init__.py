"""One module for each kind of device. Each turns a checked `Problem` into a function that runs it."""

from collections.abc import Sequence

import torch

from api_base.device import CPU, Device
from gemm_amax._backends import cpu, sm90, sm100
from gemm_amax._backends.interface import Backend, Launch
from gemm_amax._problem import Problem, Tiling

BACKENDS: dict[str, Backend] = {CPU: cpu, "sm_90a": sm90, "sm_100a": sm100, "sm_103a": sm100}


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    """With `fresh_amax` the launch overwrites amax, and otherwise merges into it.

    Back ends get only what they must handle: a product that is not empty, with an N-major C.
    """
    if 0 in problem.sizes:
        return _empty_product(fresh_amax)
    backend = BACKENDS[device.arch]
    if not problem.c_is_m_major:
        return backend.prepare(problem, tiling, device, dlpack, fresh_amax)
    launch = backend.prepare(problem.transposed(), tiling, device, dlpack, fresh_amax)

    def transposed(tensors: Sequence[torch.Tensor], stream: int) -> None:
        a, b, sfa, sfb, c, amax = tensors
        launch((b, a, sfb, sfa, c.transpose(0, 1), amax), stream)

    return transposed


def _empty_product(fresh_amax: bool) -> Launch:
    @torch.no_grad()
    def launch(tensors: Sequence[torch.Tensor], stream: int) -> None:
        *_, c, amax = tensors
        (c.view(torch.uint8) if c.itemsize == 1 else c).zero_()
        if fresh_amax:
            amax.zero_()
        amax.clamp_(min=0)

    return launch
