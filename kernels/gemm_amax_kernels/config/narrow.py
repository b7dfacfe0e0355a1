"""What is fixed when the streaming kernels are compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.arguments import Strides
from gemm_amax_kernels.config.formats import BF16, Number, WeightByte
from gemm_amax_kernels.config.weights import STEP_K, ScaledWeights

TILE_WEIGHTS = 128  # rows of B, so columns of C
TILE_TOKENS = (8, 16, 32, 64, 128)
PORTABLE_TILE_TOKENS = (8, 16, 32, 64)  # with no wgmma, each warp reads all of them from shared memory
IN_PLACE_TILE_TOKENS = (8, 16, 32)  # for more, reordering costs more than the launch that it saves
CREW_WARPS = 8  # 16 rows of the tile each
MAX_SPLITS = 8  # the largest cluster that every GPU can run
# Between the float32 sums of two tokens. The four words to spare spread a warp's stores over all banks.
SUMS_PITCH = 4 * (TILE_WEIGHTS + 4)
# Less than a CTA could have, so that a few CTAs of the tokens kernel fit on the same SM.
SHARED_BYTES, BARRIER_BYTES = 224 * 1024, 512
SMALL_SHARED_BYTES = 99 * 1024  # all that SM120 gives a CTA, and under half of any other SM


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
class StreamConfig:
    """Shared memory holds, in order: the stages' tokens, their weights, their scales, and the barriers.

    At the end, the CTA's sums take the place of the stages. A `portable` kernel runs on every architecture:
    it has no wgmma, and fits SM120's shared memory. One that is `in_place` reads the caller's bfloat16 A.
    """

    weights: ScaledWeights | GroupwiseWeights
    tile_tokens: int
    operand: Number = BF16
    portable: bool = False
    in_place: bool = False

    module: ClassVar[str] = "gemm_amax_kernels.gemm.narrow"
    all_lanes_arrive: ClassVar[bool] = False  # when a stage is free again

    @property
    def name(self) -> str:
        variant = "_portable" * self.portable + "_in_place" * self.in_place
        return f"stream_{self.weights.name}_{self.operand.name}_{self.tile_tokens}{variant}"

    @property
    def uses_wgmma(self) -> bool:
        return not self.portable and self.tile_tokens > 8

    @property
    def crews(self) -> int:
        """Crews take the steps in turn. Unless the MMAs are wide, one crew cannot keep the SM issuing."""
        return 2 if self.tile_tokens <= 16 else 1

    @property
    def math_warps(self) -> int:
        return self.crews * CREW_WARPS

    @property
    def reordering_warps(self) -> int:
        return 4 if self.in_place else 0

    @property
    def token_bytes(self) -> int:
        return self.tile_tokens * STEP_K * self.operand.bits // 8

    @property
    def weight_bytes(self) -> int:
        return TILE_WEIGHTS * self.weights.line_bytes

    @property
    def room_for_stages(self) -> int:
        return (SMALL_SHARED_BYTES if self.portable else SHARED_BYTES) - BARRIER_BYTES

    @property
    def stages(self) -> int:
        """A multiple of `crews`, so that every lap of a stage goes to the same crew."""
        stage_bytes = self.token_bytes + self.weight_bytes + self.weights.scale_bytes
        return self.room_for_stages // stage_bytes // self.crews * self.crews

    @property
    def landings(self) -> int:
        """Barriers for the tokens on their way. Every lap of one goes to the same reordering warp."""
        return self.stages + -self.stages % self.reordering_warps if self.in_place else 0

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
        return self.barrier_offset + BARRIER_BYTES
