"""A weight as the kernels that decode it in registers see it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from gemm_amax_kernels.config.formats import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    BF16,
    E2M1,
    E4M3,
    E5M2,
    F16,
    FP4_HEADROOM,
    FP8_BLOCK,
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
    is_promoted: ClassVar[bool] = False  # Its scales multiply each k-tile's sums, and not its elements.
    is_transposed: ClassVar[bool] = False  # K runs down its stored rows, and its blocks along N.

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

    def has_a_branch(self, operand: Number) -> bool:
        """Whether decoding takes one, for large scales."""
        return False

    def has_outliers(self, operand: Number) -> bool:
        """Whether decoding can leave blocks out, which `operand` cannot hold."""
        return False


class Window(NamedTuple):
    """The E8M0 bytes from `first` on, which become the float16 factors from 2^`least_factor` on."""

    first: int
    width: int
    least_factor: int


# An element's last bit times the least factor is at least float16's, 2^-24, and no product overflows.
# fp4's scales then go from 2^-20 to 2^4, e4m3's from 2^-24 to 2^-3, and e5m2's from 2^-24 to 2^-16.
_WINDOWS = {E2M1: Window(107, 25, -9), E4M3: Window(103, 22, -14), E5M2: Window(103, 9, -8)}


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
        So does float16, with 2^14 and 2^16.
        """
        return 7 if self.blocking.scale == E4M3 else 0

    @property
    def window(self) -> Window:
        """See `formats.float16`."""
        return _WINDOWS[self.element]

    def has_a_branch(self, operand: Number) -> bool:
        return operand == BF16 and self.element == E2M1 and self.blocking.scale != E4M3

    def has_outliers(self, operand: Number) -> bool:
        return operand == F16 and self.blocking.scale != E4M3

    def gain_as(self, operand: Number) -> int:
        """Folded fp4 is too large."""
        if operand == E4M3:
            return -FP4_HEADROOM if self.element == E2M1 else 0
        if self.has_outliers(operand):
            return self.window.first - 127 - self.window.least_factor + 14 * (self.element == E2M1)
        return self.gain

    @property
    def scale_bytes(self) -> int:
        return TILE_K // self.blocking.size // ATOM_BLOCKS * ATOM_BYTES


@dataclass(frozen=True)
class Fp8BlockWeights(ScaledWeights):
    """An element times a float32 scale fits no 16-bit type."""

    blocking: Blocking = FP8_BLOCK
    element: Number = E4M3

    is_promoted: ClassVar[bool] = True
    scale_bytes: ClassVar[int] = ATOM_BYTES

    def has_outliers(self, operand: Number) -> bool:
        return False


@dataclass(frozen=True)
class TransposedWeights(ScaledWeights):
    """Any of those, as the backward pass takes it. It is decoded to bfloat16 only."""

    is_transposed: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"{super().name}_transposed"

    @property
    def run_bytes(self) -> int:
        """Of the atoms that lie side by side in a tile."""
        return TILE_WEIGHTS // self.blocking.atom_k * ATOM_BYTES

    @property
    def scale_bytes(self) -> int:
        return 2 * self.run_bytes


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
