"""A route is a family of kernels. It offers candidates, and the cheapest of them makes the plan."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._core.cost import Cost
from gemm_amax._core.plan import Plan

P = TypeVar("P", contravariant=True)
# For what is not timed: a kernel that has no rival, a library, and plain torch operations.
UNRIVALLED, LIBRARY, REFERENCE = Cost(0.0), Cost(1e30), Cost(2e30)


class Candidate(Protocol[P]):
    """One compiled kernel, with the passes that it needs."""

    @property
    def name(self) -> str:
        """Candidates that differ only in their tile or their formats share it."""

    @property
    def kernels(self) -> Sequence[KernelConfig]:
        """All that a plan may launch. The last is the one that the others prepare for."""

    @property
    def takes_a_bound(self) -> bool:
        """Whether it can plan a problem whose M is one."""

    def cost(self, problem: P, device: Device) -> Cost | None:
        """None for sizes that it cannot take."""

    def plan(self, problem: P, schedule: Any, device: Device) -> Plan:
        """With one of the schedules that `cost` gave. It does all that depends on no address."""


class Route(Protocol[P]):
    def __call__(self, kind: P, /) -> Iterable[Candidate[P]]:
        """The candidates for problems of this kind, which has neither sizes nor strides."""


class Untimed(NamedTuple):
    """A candidate with no schedule to choose, and the same `rank` for all sizes that it `fits`."""

    name: str
    planner: Callable[[Any, Device], Plan]
    kernels: Sequence[KernelConfig] = ()
    rank: Cost = UNRIVALLED
    fits: Callable[[Any], bool] = lambda problem: True
    takes_a_bound: bool = False

    def cost(self, problem: Any, device: Device) -> Cost | None:
        return self.rank if self.fits(problem) else None

    def plan(self, problem: Any, schedule: None, device: Device) -> Plan:
        return self.planner(problem, device)
