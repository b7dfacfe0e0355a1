"""One case through the candidates of one name. It changes the routes, so it needs a process of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from api_base.device import Device
from gemm_amax import _routes
from gemm_amax._api.experts.planning import UnplannableError
from gemm_amax._check import timing
from gemm_amax._check.cases import Case, Setting, Trial
from gemm_amax._core.cost import Cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.route import Candidate

# N and K, at which a case is checked and at which it is timed. 8192 columns are 64 tiles, so three tiles of
# rows fill the largest card.
GPU_SIZES, CPU_SIZES = (2048, 8192), (256, 256)


class Outcome(NamedTuple):
    status: str  # "ok", "not taken", or what went wrong
    detail: str = ""


class _NotTaken(UnplannableError):
    """A layer of experts then tries its other way."""


class _Taken(NamedTuple):
    kernels: list[str]  # the last of the plan's, if it has any
    is_default: bool


class _Alone(NamedTuple):
    """It loads only the kernels that its plans take, and notes each plan that it makes."""

    candidate: Candidate[Any]
    usual: _routes.Offer
    taken: list[_Taken]
    name: str
    takes_a_bound: bool
    kernels: tuple[()] = ()

    def cost(self, problem: Any, device: Device) -> Cost | None:
        return self.candidate.cost(problem, device)

    def plan(self, problem: Any, schedule: Any, device: Device) -> Plan:
        default = _routes.cheapest(self.usual, problem, device)
        kernels = [each.name for each in self.candidate.kernels[-1:]]
        self.taken.append(_Taken(kernels, default is not None and default.candidate.name == self.name))
        return self.candidate.plan(problem, schedule, device)


@contextlib.contextmanager
def _only(name: str, case: Case, device: torch.device) -> Iterator[list[_Taken]]:
    """Yields the plans that are made. The block ends quietly if these candidates refuse the call."""
    taken: list[_Taken] = []

    def alone(kind: Any, usual: _routes.Offer) -> _routes.Offer:
        if not any(each.name == name for each in usual):
            raise _NotTaken
        return [_Alone(each, usual, taken, name, each.takes_a_bound) for each in usual if each.name == name]

    with _routes.replaced(_routes.supported_device(device, "check").arch, case.problem_type, alone):
        try:
            yield taken
        except (_NotTaken, NotImplementedError):
            if taken:
                raise


def run(device: torch.device, name: str, case: Case) -> Outcome:
    checked_size, timed_size = GPU_SIZES if device.type == "cuda" else CPU_SIZES
    trial = case.build(Setting(device, checked_size))
    with _only(name, case, device) as taken:
        result = trial.call()
    if not taken:
        return Outcome("not taken")
    if not (error := _error(trial, result)) <= trial.bound:
        return Outcome("WRONG", f"error {error:.1e}, expected at most {trial.bound:.1e}")
    return Outcome("ok", f"error {error:.0e}{_times(name, case, Setting(device, timed_size, device))}")


def _times(name: str, case: Case, setting: Setting) -> str:
    """With the kernel that was timed, and whether a user's call would get this route."""
    trial = case.build(setting)
    with _only(name, case, setting.device) as taken:
        ours = timing.microseconds(trial.call, setting.device)
    if not taken:
        return ""
    peer = f", {timing.microseconds(trial.peer, setting.device):7.1f} µs in bfloat16" if trial.peer else ""
    notes = [*taken[-1].kernels, *["the default"] * taken[-1].is_default]
    return ", ".join([f", {ours:7.1f} µs{peer}", *notes])


def _error(trial: Trial, result: Any) -> float:
    """That of the worst row, so that one bad tile is not lost in a large matrix."""
    actual, expected = trial.read(result).cpu().double(), trial.expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max().item()
