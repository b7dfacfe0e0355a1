"""Hopper: three routes to one result, and the choice between them."""

from collections.abc import Sequence

from api_base import cache
from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._backends.interface import Launch
from gemm_amax._backends.sm90 import dense, fast, grouped, streaming
from gemm_amax._problem import Problem, Tiling

NAME = "sm90"
SUPPORT = "decoded"
TAKES_PLAIN_A = True


def all_kernels() -> Sequence[KernelConfig]:
    routes = (dense, fast, streaming, grouped)
    return list(dict.fromkeys(config for route in routes for config in route.all_kernels()))


def prepare(problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool) -> Launch:
    """Asking for a tile or a cluster shape is asking for the dense kernel."""
    candidates = [route for route in (dense, fast, streaming) if route.serves(problem)]
    if tiling != Tiling():
        candidates = [dense]
    # Whatever another size could need is loaded now, so that it will not wait for the compiler.
    for route in candidates:
        for config in route.kernels(problem):
            cache.load(config, device.arch)
    chosen = min(candidates, key=lambda route: route.estimate(problem, device))
    return chosen.prepare(problem, tiling, device, dlpack, fresh_amax)
