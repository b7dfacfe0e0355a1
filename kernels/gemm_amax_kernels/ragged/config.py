"""What is fixed when the ragged kernels are compiled, and what they learn at run time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.common.arguments import Bytes, ScaleRule, Strides
from gemm_amax_kernels.common.formats import ceil_div
from gemm_amax_kernels.sm90.wide.config import PAIR, WideConfig
from gemm_amax_kernels.streaming.config import (
    BARRIER_BYTES,
    SHARED_BYTES,
    SMALL_SHARED_BYTES,
    SUMS_PITCH,
    StreamConfig,
)

ENTRY_BYTES = 16  # in the table of tiles
LANE_COLUMNS = 4  # of C, which a lane stores at once
_BATCH_LINES = 64  # of sums, which pass through shared memory at a time


class Groups(NamedTuple):
    """What the table is made from, besides the groups' ends. A token takes `parts` lines."""

    experts: int
    rows: int
    parts: int
    tile_lines: int

    @property
    def most_tiles(self) -> int:
        """Each group, and the rows past the last, can end in a tile with one line."""
        spare = min(self.rows, self.experts + 1) * (self.tile_lines - 1)
        return ceil_div(self.rows * self.parts + spare + 1, self.tile_lines) - 1

    @property
    def table_bytes(self) -> int:
        return (1 + self.most_tiles) * ENTRY_BYTES


class Pitches(NamedTuple):
    """From one expert's terms to the next's, or 0."""

    b_global: Bytes
    bias: Bytes


class Work(NamedTuple):
    """A patch is a cluster's tiles."""

    clusters: int
    patches: int  # the most that an expert's rows can touch
    parts: int
    token_bytes: int  # of a line
    token_strides: Strides
    weight_strides: Strides
    pitches: Pitches


class Target(NamedTuple):
    """Where C goes. With `scales` it is quantized: by `rule`, or as NVFP4 if there is a `bound` on it."""

    c: Bytes
    line: Bytes
    output: int  # an index into `formats.OUTPUTS`
    amax: Bytes
    scales: Bytes
    bound: Bytes
    global_scale: Bytes
    rule: ScaleRule


@dataclass(frozen=True)
class TableConfig:
    module: ClassVar[str] = "gemm_amax_kernels.ragged.table"
    name: ClassVar[str] = "ragged_table"


@dataclass(frozen=True)
class NarrowConfig(StreamConfig):
    """The stages stay in use from tile to tile, so the sums have a place of their own, after the barriers."""

    module: ClassVar[str] = "gemm_amax_kernels.ragged.narrow"
    cluster: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return f"ragged_{super().name}"

    @property
    def gain(self) -> int:
        return self.weights.gain

    @property
    def crews(self) -> int:
        """A second CTA does what a second crew would, and also hides the first one's epilogue."""
        return 1

    @property
    def ctas_per_sm(self) -> int:
        return 2 if self.tile_tokens <= 32 else 1

    @property
    def sum_lines(self) -> int:
        return min(self.tile_tokens, _BATCH_LINES)

    @property
    def room_for_stages(self) -> int:
        whole = SMALL_SHARED_BYTES if self.ctas_per_sm == 2 else SHARED_BYTES
        return whole - BARRIER_BYTES - self.sum_lines * SUMS_PITCH

    @property
    def sums_offset(self) -> int:
        return self.barrier_offset + BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.sums_offset + self.sum_lines * SUMS_PITCH


@dataclass(frozen=True)
class RaggedWideConfig(WideConfig):
    """The sums take the place of C's staging."""

    module: ClassVar[str] = "gemm_amax_kernels.ragged.wide"
    cluster: ClassVar[int] = PAIR
    ctas_per_sm: ClassVar[int] = 1
    sum_lines: ClassVar[int] = _BATCH_LINES
    sums_offset: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return f"ragged_{super().name}"

    @property
    def staging_bytes(self) -> int:
        return self.sum_lines * SUMS_PITCH


RaggedConfig = NarrowConfig | RaggedWideConfig
