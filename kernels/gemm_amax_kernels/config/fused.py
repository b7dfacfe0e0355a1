"""What is fixed when the fused kernels are compiled. Lines of sums take the place of C's staging."""

from dataclasses import dataclass
from typing import ClassVar

from gemm_amax_kernels.config.dense import GemmConfig
from gemm_amax_kernels.config.formats import E4M3, F32, Number
from gemm_amax_kernels.config.grouped import FinishingConfig
from gemm_amax_kernels.config.narrow import SUMS_PITCH, TILE_WEIGHTS


@dataclass(frozen=True)
class FusedWideConfig(FinishingConfig):
    module: ClassVar[str] = "gemm_amax_kernels.gemm.fused_wide"
    is_short_of_registers: ClassVar[bool] = True
    note_bytes: ClassVar[int] = 16
    notes: ClassVar[int] = 16  # The loader can be ahead by a piece for each stage, and one more.

    @property
    def room(self) -> int:
        return super().room - self.notes * self.note_bytes

    @property
    def notes_offset(self) -> int:
        return super().shared_bytes

    @property
    def shared_bytes(self) -> int:
        return self.notes_offset + self.notes * self.note_bytes

    @property
    def name(self) -> str:
        return f"fused_{super().name}"


@dataclass(frozen=True)
class FusedDenseConfig(GemmConfig):
    """Four stages fit only if a warp's last line has no padding, and the barriers no room to spare."""

    output: Number = F32
    tile_n: int = 256
    operand: Number = E4M3

    module: ClassVar[str] = "gemm_amax_kernels.gemm.fused_dense"
    name: ClassVar[str] = "fused_gemm_e4m3_128x256"
    warp_lines: ClassVar[int] = 8
    staging_bytes_per_warp: ClassVar[int] = (warp_lines - 1) * SUMS_PITCH + 4 * TILE_WEIGHTS
    barrier_bytes: ClassVar[int] = 64
