"""One case through one route. This changes the table of routes, so it is for a process of its own."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from api_base.device import Device
from gemm_amax import _routes
from gemm_amax._check.cases import Case, Trial
from gemm_amax._core.plan import Plan
from gemm_amax._core.route import Route

GPU_SIZE, CPU_SIZE = 2048, 256  # of N and K
_TIMED_CALLS = 20


class Outcome(NamedTuple):
    status: str  # "ok", "not taken", or what went wrong
    detail: str = ""


class _Alone(Route[Any]):
    """It loads only the kernels that its plans take, and notes that it has made one."""

    def __init__(self, route: Route[Any]) -> None:
        self._route, self.has_planned = route, False
        vars(self).update(problem_type=route.problem_type, serves=route.serves, estimate=route.estimate)

    def plan(self, problem: Any, device: Device) -> Plan:
        self.has_planned = True
        return self._route.plan(problem, device)


def run(device: torch.device, index: int, case: Case) -> Outcome:
    """`index` is that of a route in the device's table."""
    arch = _routes.supported_device(device, "check").arch
    trial = case.build(device, GPU_SIZE if device.type == "cuda" else CPU_SIZE)
    route = _Alone(_routes.TABLE[arch].routes[index])
    with _routes.only(arch, route):
        try:
            result = trial.call()
        except NotImplementedError:
            if route.has_planned:
                raise
        if not route.has_planned:
            return Outcome("not taken")
        error = _error(trial, result)
        if not error <= trial.bound:
            return Outcome("WRONG", f"error {error:.1e}, expected at most {trial.bound:.1e}")
        ours = _microseconds(trial.call, device)
    peer = f", {_microseconds(trial.peer, device):7.0f} µs in bfloat16" if trial.peer else ""
    return Outcome("ok", f"error {error:.0e}, {ours:7.0f} µs{peer}")


def _error(trial: Trial, result: Any) -> float:
    """That of the worst row, so that one bad tile is not lost in a large matrix."""
    actual, expected = trial.read(result).cpu().double(), trial.expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()


def _microseconds(call: Callable[[], Any], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    call()
    wait()
    start = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        call()
    wait()
    return (time.perf_counter() - start) / _TIMED_CALLS * 1e6
