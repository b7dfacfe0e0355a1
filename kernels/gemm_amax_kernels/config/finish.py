"""The kernel learns all at run time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple


class Span(NamedTuple):
    first: int
    size: int


class Window(NamedTuple):
    """The part of C that some contiguous float32 sums stand for. Its first column is a multiple of 4."""

    batches: Span
    rows: Span
    columns: Span


@dataclass(frozen=True)
class FinishConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.finish"
    name: ClassVar[str] = "finish_sums"
