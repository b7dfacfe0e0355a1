"""What is fixed when a Hopper kernel is compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass
from typing import ClassVar

from gemm_amax_kernels.common.formats import Blocking, Number

SHARED_MEMORY_BYTES = 227 * 1024
BF16_BYTES = 2


@dataclass(frozen=True)
class DecodeConfig:
    blocking: Blocking

    module: ClassVar[str] = "gemm_amax_kernels.sm90.decode"

    @property
    def name(self) -> str:
        return f"decode_{self.blocking.name}"


@dataclass(frozen=True)
class GemmConfig:
    """Shared memory holds, in this order: the operand stages, the staging buffers of C, the barriers."""

    output: Number
    tile_n: int

    module: ClassVar[str] = "gemm_amax_kernels.sm90.gemm"
    tile_m: ClassVar[int] = 128
    tile_k: ClassVar[int] = 64  # one swizzled line of bfloat16
    math_warps: ClassVar[int] = 8
    warp_rows: ClassVar[int] = 16
    staging_bytes_per_warp: ClassVar[int] = 2 * warp_rows * 128  # two boxes
    barrier_bytes: ClassVar[int] = 256

    @property
    def name(self) -> str:
        return f"gemm_{self.tile_m}x{self.tile_n}_{self.output.name}"

    @property
    def a_bytes(self) -> int:
        return self.tile_m * self.tile_k * BF16_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.tile_k * BF16_BYTES

    @property
    def stages(self) -> int:
        reserved = self.math_warps * self.staging_bytes_per_warp + self.barrier_bytes
        return (SHARED_MEMORY_BYTES - reserved) // self.stage_bytes

    @property
    def staging_offset(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def barrier_offset(self) -> int:
        return self.staging_offset + self.math_warps * self.staging_bytes_per_warp

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + self.barrier_bytes
