"""A weight as the kernels that decode it in registers see it."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from gemm_amax_kernels.config.formats import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    E2M1,
    E4M3,
    FP4_HEADROOM,
    Blocking,
    Number,
    WeightByte,
)

TILE_K = 128
TILE_WEIGHTS = 128  # rows of B, so columns of C
GROUP_GRANULE = 16  # N and the group size of DeepSpeed's weights are multiples of this
FOLD_TABLE_BYTES = 32 * 8  # see `formats.folding`


class Weights(Protocol):
    """What the host needs of a format to plan shared memory. `formats.table` has its device code."""

    gathers_scales: ClassVar[bool]  # with a warp, because TMA cannot copy them

    @property
    def name(self) -> str: ...

    @property
    def bits(self) -> int:
        """Of an element."""

    @property
    def line_bytes(self) -> int:
        """Of the elements that a stage has for each row of B."""
        return TILE_K * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        """Of a stage."""

    def gain_as(self, operand: Number) -> int:
        """The sums are this many powers of two too small, if the tensor cores multiply `operand`."""
        return 0


@dataclass(frozen=True)
class ScaledWeights(Weights):
    """K-major and block-scaled."""

    blocking: Blocking
    element: Number

    gathers_scales: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return f"{self.blocking.name}_{self.element.name}"

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def gain(self) -> int:
        """The sums are this many powers of two too small, which spares NVFP4 a multiplication.

        Elements are decoded 2^126 times too small, and the scale has to make up for it. But the largest
        E4M3 scale is 1.75 × 2^8 and bfloat16 ends below 2^128, so a scale can take only 2^119. That leaves 7.
        """
        return 7 if self.blocking.scale == E4M3 else 0

    def gain_as(self, operand: Number) -> int:
        """Folded fp4 is too large."""
        if operand == E4M3:
            return -FP4_HEADROOM if self.element == E2M1 else 0
        return self.gain

    @property
    def scale_bytes(self) -> int:
        return TILE_K // self.blocking.size // ATOM_BLOCKS * ATOM_BYTES


@dataclass(frozen=True)
class DeepSpeedWeights(Weights):
    """N-major fp8, with a float32 scale for each group of consecutive bytes."""

    byte: WeightByte

    gathers_scales: ClassVar[bool] = True
    bits: ClassVar[int] = 8
    # A stage has a scale for each k and each granule. The words to spare spread their copies over all banks.
    scale_pitch: ClassVar[int] = 4 * (TILE_K + 4)
    scale_bytes: ClassVar[int] = TILE_WEIGHTS // GROUP_GRANULE * scale_pitch

    @property
    def name(self) -> str:
        return f"deepspeed_{self.byte.name.lower()}"
