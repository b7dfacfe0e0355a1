"""What is fixed when the dense kernels are compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.formats import BF16, TERM_BYTES, Number
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.narrow import SUMS_PITCH, TILE_WEIGHTS
from gemm_amax_kernels.config.schedulers import Scheduler

SHARED_MEMORY_BYTES = 227 * 1024
BF16_BYTES = 2


@dataclass(frozen=True)
class DenseConfig(GemmConfig):
    """Shared memory holds, in order: the operand stages, C's staging, the columns' terms, the barriers.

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
    k_bytes: ClassVar[int] = 128  # of a row in one stage: a swizzled line
    consumer_warps: ClassVar[int] = 8
    warp_rows: ClassVar[int] = 16
    warp_lines: ClassVar[int] = 8  # of sums at a time, in a fused epilogue

    @property
    def options(self) -> str:
        return f"{self.operand.name}_{self.tile_m}x{self.tile_n}" + (
            f"_{self.output.name}" if self.output else ""
        )

    @property
    def staging_bytes_per_warp(self) -> int:
        """Lines of sums, or two boxes of C."""
        if self.is_fused:
            return (self.warp_lines - 1) * SUMS_PITCH + 4 * TILE_WEIGHTS
        return 2 * self.warp_rows * 128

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
        return (SHARED_MEMORY_BYTES - reserved) // self.stage_bytes

    @property
    def staging_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def terms_offset(self) -> int:
        return self.staging_offset + self.consumer_warps * self.staging_bytes_per_warp

    @property
    def barrier_offset(self) -> int:
        return self.terms_offset + self.tile_n * TERM_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + self.barrier_bytes
