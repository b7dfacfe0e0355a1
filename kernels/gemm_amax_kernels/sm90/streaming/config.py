"""What is fixed when the streaming kernels are compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.common.arguments import Strides
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, ATOM_BYTES, BF16, E4M3, Blocking, Number, WeightByte

TILE_WEIGHTS = 128  # rows of B, so columns of C
TILE_TOKENS = (8, 16, 32, 64, 128)
STEP_K = 128
CREW_WARPS = 8  # 16 rows of the tile each
MAX_SPLITS = 8  # the largest cluster that every Hopper GPU can run
# Between the float32 sums of two tokens. The four words to spare spread a warp's stores over all banks.
SUMS_PITCH = 4 * (TILE_WEIGHTS + 4)
# Less than a CTA could have, so that a few CTAs of the tokens kernel fit on the same SM.
_SHARED_BYTES, _BARRIER_BYTES = 224 * 1024, 512


class Work(NamedTuple):
    """Run-time arguments. A token takes `parts` rows of the token matrix, whose products are added."""

    splits: int
    parts: int
    group: int  # of `GroupwiseWeights`
    output: int  # an index into `formats.OUTPUTS`
    token_strides: Strides
    weight_strides: Strides
    c_strides: Strides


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

    @property
    def scale_bytes(self) -> int:
        return STEP_K // self.blocking.size // ATOM_BLOCKS * ATOM_BYTES


@dataclass(frozen=True)
class GroupwiseWeights:
    """N-major fp8, with a float32 scale for each group of consecutive bytes."""

    byte: WeightByte

    line_bytes: ClassVar[int] = TILE_WEIGHTS
    # A stage has a scale for each k and each warp. The words to spare spread their copies over all banks.
    scale_pitch: ClassVar[int] = 4 * (STEP_K + 4)
    scale_bytes: ClassVar[int] = CREW_WARPS * scale_pitch
    gain: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return f"groupwise_{self.byte.value}"


@dataclass(frozen=True)
class TokensConfig:
    """`source` is how A is stored. `weight_bits` decides the order of K."""

    source: Blocking | Number
    weight_bits: int

    module: ClassVar[str] = "gemm_amax_kernels.sm90.streaming.tokens"

    @property
    def name(self) -> str:
        return f"tokens_{self.source.name}_for_fp{self.weight_bits}"


@dataclass(frozen=True)
class StreamConfig:
    """Shared memory holds, in order: the stages' tokens, their weights, their scales, and the barriers.

    At the end, the CTA's sums take the place of the stages.
    """

    weights: ScaledWeights | GroupwiseWeights
    tile_tokens: int
    operand: Number = BF16

    module: ClassVar[str] = "gemm_amax_kernels.sm90.streaming.gemm"

    @property
    def name(self) -> str:
        return f"stream_{self.weights.name}_{self.operand.name}_{self.tile_tokens}"

    @property
    def crews(self) -> int:
        """Crews take the steps in turn. Unless the MMAs are wide, one crew cannot keep the SM issuing."""
        return 2 if self.tile_tokens <= 16 else 1

    @property
    def math_warps(self) -> int:
        return self.crews * CREW_WARPS

    @property
    def token_bytes(self) -> int:
        return self.tile_tokens * STEP_K * 2

    @property
    def weight_bytes(self) -> int:
        return TILE_WEIGHTS * self.weights.line_bytes

    @property
    def stages(self) -> int:
        """A multiple of `crews`, so that every lap of a stage goes to the same crew."""
        stage_bytes = self.token_bytes + self.weight_bytes + self.weights.scale_bytes
        return (_SHARED_BYTES - _BARRIER_BYTES) // stage_bytes // self.crews * self.crews

    @property
    def weight_offset(self) -> int:
        return self.stages * self.token_bytes

    @property
    def scale_offset(self) -> int:
        return self.weight_offset + self.stages * self.weight_bytes

    @property
    def barrier_offset(self) -> int:
        return self.scale_offset + self.stages * self.weights.scale_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + _BARRIER_BYTES
