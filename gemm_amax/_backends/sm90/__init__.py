"""Hopper: three routes to one result, and the choice between them."""

from collections.abc import Sequence
from types import ModuleType

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._backends.interface import Launch
from gemm_amax._backends.sm90 import dense, fast, groupwise, streaming
from gemm_amax._problem import Problem, Tiling

NAME = "sm90"
SUPPORT = "decoded"
TAKES_PLAIN_A = True


def all_kernels() -> Sequence[KernelConfig]:
    routes = (dense, fast, streaming, groupwise)
    return list(dict.fromkeys(config for route in routes for config in route.all_kernels()))


def _routes(problem: Problem, tiling: Tiling) -> list[ModuleType]:
    """Asking for a tile or a cluster shape is asking for the dense kernel."""
    return [
        route
        for route in ((dense, fast, streaming) if tiling == Tiling() else (dense,))
        if route.serves(problem)
    ]


def kernels(problem: Problem, tiling: Tiling) -> Sequence[KernelConfig]:
    return [config for route in _routes(problem, tiling) for config in route.kernels(problem)]


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    chosen = min(_routes(problem, tiling), key=lambda route: route.estimate(problem, device))
    return chosen.prepare(problem, tiling, device, dlpack, fresh_amax)
