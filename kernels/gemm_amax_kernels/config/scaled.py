"""What is fixed when the kernel for two operands in "fp8_block" is compiled."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import ATOM_ROWS, E4M3, FP8_BLOCK, Number, ceil_div
from gemm_amax_kernels.config.schedulers import Scheduler


@dataclass(frozen=True)
class ScaledConfig(DenseConfig):
    """It has the dense kernel's consumer warps, epilogues and order of shared memory."""

    operand: Number = field(default=E4M3, init=False)
    scheduler: Scheduler = field(default=Scheduler.STATIC_STREAM_K, kw_only=True)

    mainloop: ClassVar[str] = "scaled"
    barrier_bytes: ClassVar[int] = 512  # with the notes, and the collector's words
    summary_bytes: ClassVar[int] = 128  # after a stage's scales. TMA needs the next ones aligned so.
    note_readers: ClassVar[int] = DenseConfig.consumer_warps + 2
    is_short_of_registers: ClassVar[bool] = True

    @property
    def stored_as(self) -> str:
        return FP8_BLOCK.name

    @property
    def box_buffers(self) -> int:
        """One makes room for a stage more: 3 to 5% on an H200. Two cannot take turns at an odd count."""
        return 2 if self.tile_n == self.span else 1

    @property
    def warp_lines(self) -> int:
        """With 8, the widest tile would have only three stages."""
        return 8 if self.tile_n == self.span else 4

    @property
    def a_atoms(self) -> int:
        """A group's tile starts at any row."""
        return 1 + self.is_grouped

    @property
    def b_atoms(self) -> int:
        return ceil_div(self.tile_n + ATOM_ROWS - self.span, ATOM_ROWS)

    @property
    def span(self) -> int:
        """So many rows of B have their scales in one atom, wherever the tile starts."""
        return math.gcd(self.tile_n, ATOM_ROWS)

    @property
    def mma_width(self) -> int:
        """A k-tile's sums need registers beside the totals."""
        return self.tile_n if self.tile_n < 2 * ATOM_ROWS else ATOM_ROWS

    @property
    def scale_pitch(self) -> int:
        return self.scale_bytes + self.summary_bytes
