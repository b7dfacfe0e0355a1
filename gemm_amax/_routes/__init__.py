"""From a problem to a plan: the routes of its architecture offer candidates, and the cheapest is planned."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from api_base import cache, device
from api_base.device import CPU, Device
from api_base.kernel import KernelConfig
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import ANY, AnyProblem
from gemm_amax._core.route import Candidate
from gemm_amax._routes.table import TABLE, kinds
from gemm_amax_kernels.config.narrow import TILE_TOKENS as NARROW_TILES
from gemm_amax_kernels.config.wide import BF16_TILE_TOKENS as WIDE_TILES

Offer = list[Candidate[Any]]
_FEW_TILES = 4
ADVICE = "Move them to a supported GPU, or to the CPU for the reference."


def supported_device(where: torch.device, who: str) -> Device:
    found = device.inspect(where)
    device.require_arch(found, TABLE, who, ADVICE)
    return found


def candidates(arch: str, kind: AnyProblem) -> Offer:
    return [candidate for route in TABLE[arch].routes[type(kind)] for candidate in route(kind)]


def _kernels(offered: Iterable[Candidate[Any]]) -> list[KernelConfig]:
    return list(dict.fromkeys(config for candidate in offered for config in candidate.kernels))


def all_kernels(arch: str) -> list[KernelConfig]:
    return _kernels(candidate for kind in kinds() for candidate in candidates(arch, kind))


def bound_of_rows(m: int) -> int:
    """The most rows that take as many tiles as `m` do, so that one plan serves them all.

    The narrow and the GEMV kernel count their tiles as they are launched. Only a few matter to the choice.
    """
    return m + min(
        [-m % tile for tile in (8, *NARROW_TILES, *WIDE_TILES) if tile >= 128 or m <= _FEW_TILES * tile]
    )


def names(arch: str) -> dict[str, type]:
    """Of all candidates, each with its type of problem."""
    return {candidate.name: type(kind) for kind in kinds() for candidate in candidates(arch, kind)}


class Choice(NamedTuple):
    candidate: Candidate[Any]
    schedule: Any
    microseconds: float


def cheapest(offered: Offer, problem: AnyProblem, target: Device) -> Choice | None:
    """The cheapest candidate, or the first of equals. None if none takes the sizes.

    Some can tell their `least` time quickly. They are asked in that order, until the rest cannot win.
    """
    floors = [each.least(problem, target) if hasattr(each, "least") else -math.inf for each in offered]
    best, chosen = (sys.float_info.max, 0), None
    for index in sorted(range(len(offered)), key=floors.__getitem__):
        if floors[index] > best[0]:
            break
        if (cost := offered[index].cost(problem, target)) and (cost.time, index) < best:
            best, chosen = (cost.time, index), Choice(offered[index], cost.options[0].schedule, cost.time)
    return chosen


class Planner:
    """For all problems of one kind. Its first plan loads every candidate, so that a new M never waits."""

    def __init__(self, arch: str, problem_type: Any, *kind: Any) -> None:
        self._arch, self._is_loaded = arch, False
        self.candidates = candidates(arch, problem_type(ANY, ANY, *kind))

    def choose(self, problem: AnyProblem, target: Device) -> Choice | None:
        # No kernel ever gets an empty problem.
        return cheapest(candidates(CPU, problem) if 0 in problem.sizes else self.candidates, problem, target)

    def find(self, problem: AnyProblem, target: Device) -> Plan | None:
        chosen = self.choose(problem, target)
        return chosen and self.carry_out(chosen, problem, target)

    def carry_out(self, chosen: Choice, problem: AnyProblem, target: Device) -> Plan:
        if not self._is_loaded:
            cache.load_all(_kernels(self.candidates), self._arch)
            self._is_loaded = True
        return chosen.candidate.plan(problem, chosen.schedule, target)

    def plan(self, problem: AnyProblem, target: Device) -> Plan:
        if (found := self.find(problem, target)) is None:
            raise NotImplementedError(f"the sizes {tuple(problem.sizes)} are beyond the kernels for {target}")
        return found


def planner(arch: str, kind: AnyProblem) -> Planner:
    return remember(Planner, arch, type(kind), *kind[2:])


def plan(problem: AnyProblem, target: Device) -> Plan:
    return planner(target.arch, problem).plan(problem, target)


@contextlib.contextmanager
def replaced(arch: str, problem_type: type, change: Callable[[Any, Offer], Offer]) -> Iterator[None]:
    """For checks and benchmarks: in the whole process, the candidates are `change(kind, the usual ones)`."""
    backend = TABLE[arch]

    def changed(kind: AnyProblem) -> Offer:
        return change(kind, [each for route in backend.routes[problem_type] for each in route(kind)])

    TABLE[arch] = backend._replace(routes={**backend.routes, problem_type: [changed]})
    remember.cache_clear()
    try:
        yield
    finally:
        TABLE[arch] = backend
        remember.cache_clear()
