"""One case through the candidates of one name. It changes the routes, so it needs a process of its own."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from api_base.device import Device
from gemm_amax import _routes
from gemm_amax._api.experts.planning import UnplannableError
from gemm_amax._check.cases import Case, Trial
from gemm_amax._core.cost import Cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.route import Candidate

GPU_SIZE, CPU_SIZE = 2048, 256  # of N and K
_TIMED_CALLS = 20


class Outcome(NamedTuple):
    status: str  # "ok", "not taken", or what went wrong
    detail: str = ""


class _NotTaken(UnplannableError):
    """A layer of experts then tries its other way."""


class _Alone(NamedTuple):
    """It loads only the kernels that its plans take, and notes each plan that it makes."""

    candidate: Candidate[Any]
    planned: list[Any]
    name: str
    takes_a_bound: bool
    kernels: tuple[()] = ()

    def cost(self, problem: Any, device: Device) -> Cost | None:
        return self.candidate.cost(problem, device)

    def plan(self, problem: Any, schedule: Any, device: Device) -> Plan:
        self.planned.append(problem)
        return self.candidate.plan(problem, schedule, device)


def run(device: torch.device, name: str, case: Case) -> Outcome:
    arch, planned = _routes.supported_device(device, "check").arch, list[Any]()
    trial = case.build(device, GPU_SIZE if device.type == "cuda" else CPU_SIZE)

    def alone(kind: Any, usual: _routes.Offer) -> _routes.Offer:
        if not any(each.name == name for each in usual):
            raise _NotTaken
        return [_Alone(each, planned, name, each.takes_a_bound) for each in usual if each.name == name]

    with _routes.replaced(arch, case.problem_type, alone):
        try:
            result = trial.call()
        except (_NotTaken, NotImplementedError):
            if planned:
                raise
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
