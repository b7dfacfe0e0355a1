"""What a back end offers."""

from collections.abc import Sequence
from typing import Any, Protocol

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._problem import Problem, Tiling
from gemm_amax._terms import Terms


class Launch(Protocol):
    def __call__(self, tensors: Sequence[Any], stream: int, terms: Terms | None = None) -> None:
        """Takes (a, b, sfa, sfb, c, amax), and the handle of the current stream.

        Only the tensors' addresses count: their layouts are in the `Problem`.
        """


class Backend(Protocol):
    NAME: str
    SUPPORT: str  # how it multiplies block-scaled operands: "native" or "decoded"
    TAKES_PLAIN_A: bool

    def all_kernels(self) -> Sequence[KernelConfig]:
        """Every kernel that `prepare` may load."""

    def kernels(self, problem: Problem, tiling: Tiling) -> Sequence[KernelConfig]:
        """Those that a problem of these types and layouts may need, whatever its sizes."""

    def prepare(
        self, problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool
    ) -> Launch:
        """Do all that does not depend on the tensors' addresses."""
