"""A route is one way to compute one type of problem."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._core.plan import Plan

P = TypeVar("P")
NEVER = float("inf")
LAST_RESORT = 1e30


class Route(ABC, Generic[P]):
    """`serves` and `kernels` are asked once for each kind of problem, and see neither sizes nor strides."""

    problem_type: ClassVar[type]
    is_native: ClassVar[bool] = False  # its tensor cores take block-scaled operands as they are
    takes_a_bound: ClassVar[bool] = False  # it can plan a `Problem` whose M is one

    def serves(self, problem: P) -> bool:
        return True

    def kernels(self, problem: P) -> Sequence[KernelConfig]:
        """Those that any size could need. They are loaded together, so that a new M never waits."""
        return []

    def all_kernels(self) -> Sequence[KernelConfig]:
        """Every kernel that `kernels` may name."""
        return []

    def estimate(self, problem: P, device: Device) -> float:
        """In microseconds, or `NEVER` for sizes that it cannot take. The least wins."""
        return 0.0

    @abstractmethod
    def plan(self, problem: P, device: Device) -> Plan:
        """Do all that does not depend on the tensors' addresses."""
