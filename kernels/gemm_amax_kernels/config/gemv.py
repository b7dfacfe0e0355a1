"""What is fixed when the GEMV kernel is compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.formats import BF16, TERM_BYTES, Number
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.schedulers import Scheduler
from gemm_amax_kernels.config.weights import ScaledWeights

MAX_WARPS = 16  # of a CTA, and of an SM, since each needs up to 128 registers


def tiles_for(weights: ScaledWeights, operand: Number) -> list[tuple[int, int]]:
    """Tokens × weights, as far as registers allow. Small ones fill the SMs, and large ones reread less."""
    count = 1 + (weights.bits == 4) + (not weights.has_outliers(operand))
    return [(8, 16), (8, 32), (16, 32)][:count]


@dataclass(frozen=True)
class GemvConfig(GemmConfig):
    """Shared memory holds, for each warp, its sums, a column's terms for each lane, and a routing weight."""

    weights: ScaledWeights
    tile_tokens: int
    tile_weights: int
    operand: Number = BF16
    scheduler: Scheduler = field(default=Scheduler.SLICED_K, kw_only=True)

    mainloop: ClassVar[str] = "gemv"

    @property
    def options(self) -> str:
        return f"{self.weights.name}_{self.operand.name}_{self.tile_tokens}x{self.tile_weights}"

    @property
    def gain(self) -> int:
        """The sums are this many powers of two too small."""
        return self.weights.gain_as(self.operand)

    @property
    def fetches_ahead(self) -> bool:
        """Whether registers hold the next k-tile's weights too. More in flight gained nothing on an H200."""
        return self.tile_tokens == 8

    @property
    def terms_offset(self) -> int:
        return 4 * self.tile_tokens * self.tile_weights

    @property
    def share_offset(self) -> int:
        return self.terms_offset + 32 * TERM_BYTES

    @property
    def warp_bytes(self) -> int:
        return self.share_offset + 16
