"""What is fixed when the swapped kernel is compiled."""

from dataclasses import dataclass
from typing import ClassVar

from gemm_amax_kernels.config.formats import Blocking
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS, EPILOGUE_WARPS, MainLoop

TILE_TOKENS = (8, 32, 128)


@dataclass(frozen=True)
class SwappedConfig(MainLoop):
    """The main loop's A is the weights. At the end, the CTA's sums take the place of the stages."""

    blocking: Blocking
    tile_n: int
    padded: str = ""

    module: ClassVar[str] = "gemm_amax_kernels.gemm.swapped"
    tile_m = CTA_ROWS
    reads_a_once = True
    crews: ClassVar[int] = 1
    math_warps: ClassVar[int] = EPILOGUE_WARPS

    @property
    def name(self) -> str:
        return f"swapped_{self.operands_name}_{self.tile_n}"

    @property
    def tile_tokens(self) -> int:
        return self.tile_n
