"""What is fixed when these kernels are compiled."""

from dataclasses import dataclass
from typing import ClassVar

from gemm_amax_kernels.config.formats import Blocking
from gemm_amax_kernels.config.tcgen05 import MainLoop


@dataclass(frozen=True)
class NativeConfig(MainLoop):
    blocking: Blocking
    tile_m: int
    tile_n: int
    padded: str = ""

    module: ClassVar[str] = "gemm_amax_kernels.gemm.grouped_tcgen05"

    @property
    def name(self) -> str:
        return f"ragged_{self.operands_name}_{self.tile_m}x{self.tile_n}"
