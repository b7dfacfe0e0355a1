"""What is fixed when the dense kernels are compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass
from typing import ClassVar

from gemm_amax_kernels.config.formats import BF16, TERM_BYTES, Number

SHARED_MEMORY_BYTES = 227 * 1024
BF16_BYTES = 2


@dataclass(frozen=True)
class GemmConfig:
    """Shared memory holds, in order: the operand stages, C's staging, the columns' terms, the barriers."""

    output: Number
    tile_n: int
    operand: Number = BF16

    module: ClassVar[str] = "gemm_amax_kernels.gemm.dense"
    tile_m: ClassVar[int] = 128
    k_bytes: ClassVar[int] = 128  # of a row in one stage: a swizzled line
    math_warps: ClassVar[int] = 8
    warp_rows: ClassVar[int] = 16
    staging_bytes_per_warp: ClassVar[int] = 2 * warp_rows * 128  # two boxes
    barrier_bytes: ClassVar[int] = 256

    @property
    def name(self) -> str:
        return f"gemm_{self.operand.name}_{self.tile_m}x{self.tile_n}_{self.output.name}"

    @property
    def a_bytes(self) -> int:
        return self.tile_m * self.k_bytes

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.k_bytes

    @property
    def stages(self) -> int:
        reserved = (
            self.math_warps * self.staging_bytes_per_warp + self.tile_n * TERM_BYTES + self.barrier_bytes
        )
        return (SHARED_MEMORY_BYTES - reserved) // self.stage_bytes

    @property
    def staging_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def terms_offset(self) -> int:
        return self.staging_offset + self.math_warps * self.staging_bytes_per_warp

    @property
    def barrier_offset(self) -> int:
        return self.terms_offset + self.tile_n * TERM_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + self.barrier_bytes
