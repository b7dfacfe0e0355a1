"""What is fixed when the dense kernels are compiled, and the shared-memory plan that follows from it."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.formats import (
    ATOM_BYTES,
    ATOM_ROWS,
    BF16,
    FP8_BLOCK,
    TERM_BYTES,
    Number,
    ceil_div,
)
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.narrow import SUMS_PITCH, TILE_WEIGHTS
from gemm_amax_kernels.config.schedulers import Scheduler

SHARED_MEMORY_BYTES = 227 * 1024
BF16_BYTES = 2
_SWIZZLE_LINES = 8  # after which a swizzle repeats


@dataclass(frozen=True)
class DenseConfig(GemmConfig):
    """Shared memory holds, in order: the operand stages, C's staging, their scales, the terms, the barriers.

    A fused epilogue learns C's type at run time. With it, four stages fit only if a warp's last line of sums
    has no padding, and the barriers no room to spare. Operands that `have_scales` are stored "fp8_block".
    """

    output: Number | None
    tile_n: int
    operand: Number = BF16
    have_scales: bool = False
    scheduler: Scheduler = field(default=Scheduler.STATIC, kw_only=True)

    mainloop: ClassVar[str] = "dense"
    tile_m: ClassVar[int] = 128
    cta_rows: ClassVar[int] = tile_m
    ctas_per_mma: ClassVar[int] = 1
    k_bytes: ClassVar[int] = 128  # of a row in one stage: a swizzled line
    consumer_warps: ClassVar[int] = 8
    # The producer's warpgroup gives its registers to the two that hold accumulators.
    producer_registers: ClassVar[int] = 40
    consumer_registers: ClassVar[int] = 232
    note_readers: ClassVar[int] = consumer_warps + 1
    summary_bytes: ClassVar[int] = 128  # after a stage's scales. TMA needs the next ones aligned so.
    warp_rows: ClassVar[int] = 16
    warp_lines: ClassVar[int] = 8  # of sums at a time, in a fused epilogue
    box_line_bytes: ClassVar[int] = 128  # of C
    most_shared_bytes: ClassVar[int] = SHARED_MEMORY_BYTES

    @property
    def options(self) -> str:
        operands = FP8_BLOCK.name if self.have_scales else self.operand.name
        return f"{operands}_{self.tile_m}x{self.tile_n}" + (f"_{self.output.name}" if self.output else "")

    @property
    def box_buffers(self) -> int:
        """Of a warp. One makes room for a fourth stage, which gains 5% on an H200.

        A grouped kernel's lines of sums leave none, so it holds a whole tile for TMA to store at leisure.
        Two cannot take turns at an odd number of boxes.
        """
        if not self.have_scales or self.tile_n == self.span:
            return 2
        return 4 if self.is_grouped else 1

    @property
    def staging_bytes_per_warp(self) -> int:
        """Lines of sums, or boxes of C. A grouped kernel has either."""
        lines = (self.warp_lines - 1) * SUMS_PITCH + 4 * TILE_WEIGHTS
        boxes = self.box_buffers * self.warp_rows * self.box_line_bytes
        if self.is_grouped:
            return max(lines + -lines % (_SWIZZLE_LINES * self.box_line_bytes), boxes)
        return lines if self.is_fused else boxes

    @property
    def a_atoms(self) -> int:
        """Of scales, in a stage. A group's tile starts at any row."""
        return self.have_scales * (1 + self.is_grouped)

    @property
    def b_atoms(self) -> int:
        return self.have_scales * ceil_div(self.tile_n + ATOM_ROWS - self.span, ATOM_ROWS)

    @property
    def span(self) -> int:
        """So many rows of B have their scales in one atom, wherever the tile starts."""
        return math.gcd(self.tile_n, ATOM_ROWS)

    @property
    def mma_width(self) -> int:
        """With scales, a k-tile's sums need registers beside the totals."""
        return self.tile_n if self.tile_n < 2 * ATOM_ROWS else ATOM_ROWS

    @property
    def scale_bytes(self) -> int:
        return (self.a_atoms + self.b_atoms) * ATOM_BYTES

    @property
    def scale_pitch(self) -> int:
        return self.scale_bytes + self.have_scales * self.summary_bytes

    @property
    def barrier_bytes(self) -> int:
        return 512 if self.have_scales else 64 if self.is_fused else 256

    @property
    def tile_k(self) -> int:
        return self.k_bytes * 8 // self.operand.bits

    @property
    def a_bytes(self) -> int:
        return self.tile_m * self.k_bytes

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.k_bytes

    @property
    def stages(self) -> int:
        reserved = (
            self.consumer_warps * self.staging_bytes_per_warp + self.tile_n * TERM_BYTES + self.barrier_bytes
        )
        return (self.most_shared_bytes - reserved) // (self.stage_bytes + self.scale_pitch)

    @property
    def staging_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def scale_offset(self) -> int:
        return self.staging_offset + self.consumer_warps * self.staging_bytes_per_warp

    @property
    def terms_offset(self) -> int:
        return self.scale_offset + self.stages * self.scale_pitch

    @property
    def barrier_offset(self) -> int:
        return self.terms_offset + self.tile_n * TERM_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + self.barrier_bytes
