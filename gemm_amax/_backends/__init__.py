"""One module for each kind of device. Each turns a checked `Problem` into a function that runs it."""

from collections.abc import Sequence

import torch

from api_base import cache, device
from api_base.device import CPU, Device
from api_base.kernel import Kernel
from gemm_amax._backends import cpu, sm90, sm100
from gemm_amax._backends.interface import Backend, Launch
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms

BACKENDS: dict[str, Backend] = {CPU: cpu, "sm_90a": sm90, "sm_100a": sm100, "sm_103a": sm100}
ADVICE = "Move them to a supported GPU, or to the CPU for the reference."


def supported_device(where: torch.device, who: str) -> Device:
    found = device.inspect(where)
    device.require_arch(found, BACKENDS, who, ADVICE)
    return found


def load_kernels(problem: Problem, tiling: Tiling, target: Device) -> list[Kernel]:
    """All that any size could need, so that a new M never waits for the compiler."""
    n_major = problem.transposed() if problem.c_is_m_major else problem
    return [cache.load(config, target.arch) for config in BACKENDS[target.arch].kernels(n_major, tiling)]


def prepare(problem: Problem, tiling: Tiling, target: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    """With `fresh_amax` the launch overwrites amax, and otherwise merges into it.

    Kernels get only what they must handle: a product that is not empty, with an N-major C.
    """
    load_kernels(problem, tiling, target)
    backend = cpu if 0 in problem.sizes else BACKENDS[target.arch]
    if not problem.c_is_m_major:
        return backend.prepare(problem, tiling, target, dlpack, fresh_amax)
    launch = backend.prepare(problem.transposed(), tiling, target, dlpack, fresh_amax)

    def transposed(tensors: Sequence[torch.Tensor], stream: int, terms: Terms | None = None) -> None:
        a, b, sfa, sfb, c, amax = tensors
        launch((b, a, sfb, sfa, c, amax), stream)

    return transposed
