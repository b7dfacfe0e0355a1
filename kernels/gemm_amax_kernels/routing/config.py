"""The routing kernels learn nearly all at run time."""

from dataclasses import dataclass
from typing import NamedTuple

from gemm_amax_kernels.config.formats import Number

THREADS = 128  # of `scatter`, `deal` and `combine`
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
