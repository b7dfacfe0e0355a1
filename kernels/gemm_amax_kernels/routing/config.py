"""The routing kernels learn nearly all at run time."""

from dataclasses import dataclass
from typing import NamedTuple

from gemm_amax_kernels.config.arguments import Bytes
from gemm_amax_kernels.config.formats import Number

THREADS = 128  # of `scatter`, `deal`, `combine` and `activate`
FEW_CHOICES = 128  # the most for `deal`: four to a lane


class Choices(NamedTuple):
    total: int
    experts: int
    index_bytes: int  # 4 or 8


class Rows(NamedTuple):
    tokens: int
    k: int
    chunks: int  # of 16 bytes, in a sorted row


@dataclass(frozen=True)
class RoutingConfig:
    job: str  # "sort", "scatter", "deal" or "combine"
    rows: Number | None = None  # what `combine` sums

    @property
    def module(self) -> str:
        return f"gemm_amax_kernels.routing.{self.job}"

    @property
    def name(self) -> str:
        return f"routing_{self.job}" + (f"_{self.rows.name}" if self.rows else "")


class Activated(NamedTuple):
    """What `activate` runs on, all contiguous. The last two addresses are for its backward pass."""

    choices: int
    chunks: int  # of 16 bytes, in a row of the values
    weight_type: int  # an index into `formats.WIDE`
    values: Bytes
    positions: Bytes
    weights: Bytes
    results: Bytes
    values_grad: Bytes = Bytes(0)
    weights_grad: Bytes = Bytes(0)  # float32


@dataclass(frozen=True)
class ActivateConfig:
    values: Number
    results: Number  # no wider than the values
    is_backward: bool

    @property
    def module(self) -> str:
        return "gemm_amax_kernels.routing.activate"

    @property
    def name(self) -> str:
        return f"routing_activate_{self.values.name}_{self.results.name}" + "_backward" * self.is_backward
