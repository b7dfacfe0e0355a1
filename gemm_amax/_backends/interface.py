"""What a back end offers."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._problem import Problem, Tiling

# Called with (a, b, sfa, sfb, c, amax) and the handle of the current stream.
Launch = Callable[[Sequence[torch.Tensor], int], None]


class Backend(Protocol):
    NAME: str
    SUPPORT: str  # how it multiplies block-scaled operands: "native" or "decoded"

    def all_kernels(self) -> Sequence[KernelConfig]:
        """Every kernel that `prepare` may load."""

    def prepare(
        self, problem: Problem, tiling: Tiling, device: Device, dlpack: bool, fresh_amax: bool
    ) -> Launch:
        """Do all that does not depend on the tensors' addresses."""
