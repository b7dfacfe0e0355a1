"""What is fixed when the dense kernels are compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.formats import (
    ATOM_BYTES,
    BF16,
    TERM_BYTES,
    Number,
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
    has no padding, and the barriers no room to spare.
    """

    output: Number | None
    tile_n: int
    operand: Number = BF16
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
    warp_rows: ClassVar[int] = 16
    box_line_bytes: ClassVar[int] = 128  # of C
    most_shared_bytes: ClassVar[int] = SHARED_MEMORY_BYTES

    @property
    def stored_as(self) -> str:
        return self.operand.name

    @property
    def options(self) -> str:
        output = f"_{self.output.name}" if self.output else ""
        return f"{self.stored_as}_{self.tile_m}x{self.tile_n}{output}"

    @property
    def box_buffers(self) -> int:
        """Of a warp."""
        return 2

    @property
    def warp_lines(self) -> int:
        """Of sums at a time, in a fused epilogue."""
        return 8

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
        """Of scales, in a stage. Only subclasses have any."""
        return 0

    @property
    def b_atoms(self) -> int:
        return 0

    @property
    def scale_bytes(self) -> int:
        return (self.a_atoms + self.b_atoms) * ATOM_BYTES

    @property
    def scale_pitch(self) -> int:
        return self.scale_bytes

    @property
    def barrier_bytes(self) -> int:
        return 64 if self.is_fused else 256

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
