"""A weight as the kernels that decode it in registers see it."""

from dataclasses import dataclass

from gemm_amax_kernels.config.formats import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    E2M1,
    E4M3,
    FP4_HEADROOM,
    Blocking,
    Number,
)

STEP_K = 128
FOLD_TABLE_BYTES = 32 * 8  # see `sm90.folding`


@dataclass(frozen=True)
class ScaledWeights:
    """K-major and block-scaled."""

    blocking: Blocking
    element: Number

    @property
    def name(self) -> str:
        return f"{self.blocking.name}_{self.element.name}"

    @property
    def line_bytes(self) -> int:
        return STEP_K * self.element.bits // 8

    @property
    def gain(self) -> int:
        """The sums are this many powers of two too small, which spares NVFP4 a multiplication.

        Elements are decoded 2^126 times too small, and the scale has to make up for it. But the largest
        E4M3 scale is 1.75 × 2^8 and bfloat16 ends below 2^128, so a scale can take only 2^119. That leaves 7.
        """
        return 7 if self.blocking.scale == E4M3 else 0

    def gain_as(self, operand: Number) -> int:
        """The same if the tensor cores multiply `operand`. Folded fp4 is too large."""
        if operand == E4M3:
            return -FP4_HEADROOM if self.element == E2M1 else 0
        return self.gain

    @property
    def scale_bytes(self) -> int:
        return STEP_K // self.blocking.size // ATOM_BLOCKS * ATOM_BYTES
