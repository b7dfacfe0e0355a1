"""From a problem to a plan: the routes of its architecture offer candidates, and the cheapest is planned."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from api_base import cache, device
from api_base.device import CPU, Device
from api_base.kernel import KernelConfig
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import ANY, AnyProblem
from gemm_amax._core.route import Candidate
from gemm_amax._routes.narrow import FEW_TILES
from gemm_amax._routes.table import TABLE, kinds
from gemm_amax_kernels.config.narrow import TILE_TOKENS as NARROW_TILES
from gemm_amax_kernels.config.wide import TILE_TOKENS as WIDE_TILES

Offer = list[Candidate[Any]]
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

    The narrow kernel counts its tiles as it is launched. They matter to the choice alone, and only if few.
    """
    tiles = (*WIDE_TILES, next((tile for tile in NARROW_TILES if FEW_TILES * tile >= m), NARROW_TILES[-1]))
    return m + min([-m % tile for tile in tiles])


def names(arch: str) -> dict[str, type]:
    """Of all candidates, each with its type of problem."""
    return {candidate.name: type(kind) for kind in kinds() for candidate in candidates(arch, kind)}


class Planner:
    """For all problems of one kind. Its first plan loads every candidate, so that a new M never waits."""

    def __init__(self, arch: str, problem_type: Any, *kind: Any) -> None:
        self._arch, self._is_loaded = arch, False
        self.candidates = candidates(arch, problem_type(ANY, ANY, *kind))

    def choose(self, problem: AnyProblem, target: Device) -> tuple[Candidate[Any], Any] | None:
        """The cheapest candidate, or the first of equals, and its schedule. None if none takes the sizes."""
        # No kernel ever gets an empty problem.
        offered = candidates(CPU, problem) if 0 in problem.sizes else self.candidates
        least, chosen = float("inf"), None
        for candidate in offered:
            if (cost := candidate.cost(problem, target)) and cost.time < least:
                least, chosen = cost.time, (candidate, cost.options[0].schedule)
        return chosen

    def find(self, problem: AnyProblem, target: Device) -> Plan | None:
        if not (chosen := self.choose(problem, target)):
            return None
        if not self._is_loaded:
            cache.load_all(_kernels(self.candidates), self._arch)
            self._is_loaded = True
        return chosen[0].plan(problem, chosen[1], target)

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
