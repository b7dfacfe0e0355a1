"""What is fixed when the narrow kernel is compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.formats import BF16, E4M3, Number
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.schedulers import ENTRY_BYTES, Scheduler
from gemm_amax_kernels.config.weights import FOLD_TABLE_BYTES, TILE_K, TILE_WEIGHTS, Weights

TILE_TOKENS = (16, 32, 48, 64, 96, 128)
PORTABLE_TILE_TOKENS = (16, 32, 64)  # with no wgmma, each warp reads all of them from shared memory
IN_PLACE_TILE_TOKENS = (16, 32)  # for more, reordering costs more than the launch that it saves
LANE_COLUMNS = TILE_WEIGHTS // 32  # of C, which a lane stores at once
CONSUMER_GROUP_WARPS = 8  # 16 rows of the tile each
MAX_SPLITS = 8  # the largest cluster that every GPU can run
# Between the float32 sums of two tokens. The four words to spare spread a warp's stores over all banks.
SUMS_PITCH = 4 * (TILE_WEIGHTS + 4)
# Less than a CTA could have, so that a few CTAs of the tokens kernel fit on the same SM.
SHARED_BYTES, BARRIER_BYTES = 224 * 1024, 512
SMALL_SHARED_BYTES = 99 * 1024  # all that SM120 gives a CTA, and under half of any other SM
_SM_SHARED_BYTES = 228 * 1024  # on Hopper
OWN_TABLE_BYTES = 1024 * ENTRY_BYTES
FAST_TILE_TOKENS = 64
STACKED_TILE_TOKENS = 128
STACKED_REGISTERS = (40, 232)  # of a producer's thread and of a consumer's


@dataclass(frozen=True)
class NarrowConfig(GemmConfig):
    """Shared memory holds, in order: the stages' tokens, their weights, their scales, and the barriers.

    Under split-K, the CTA's sums take the place of the stages at the end. A grouped kernel keeps its stages
    from tile to tile, so the sums follow the barriers, and then its own table of tiles or the folding table.

    A `portable` kernel runs on every architecture: it has no wgmma, and fits SM120's shared memory. One that
    is `in_place` reads the caller's bfloat16 A. In a grouped kernel, a second CTA on the SM does what a
    second consumer group would, and also hides the first one's epilogue. `paired` is quicker if the tiles
    are few, or if their rows end inside a fetch of L2's. A portable one that is `stacked` has two tiles of
    weights in each stage, and needs more shared memory than SM120's.
    """

    weights: Weights
    tile_tokens: int
    operand: Number = BF16
    portable: bool = False
    in_place: bool = False
    paired: bool = False
    stacked: bool = False
    scheduler: Scheduler = field(default=Scheduler.SPLIT_K, kw_only=True)

    mainloop: ClassVar[str] = "narrow"
    tile_k: ClassVar[int] = TILE_K
    widths: ClassVar[tuple[int, ...]] = (16, 24, 32, 40, 48, 64)  # of the fast loop

    @property
    def options(self) -> str:
        variant = "_portable" * self.portable + "_in_place" * self.in_place + "_paired" * self.paired
        variant += "_stacked" * self.stacked
        return f"{self.weights.name}_{self.operand.name}_{self.tile_tokens}{variant}"

    @property
    def is_fast(self) -> bool:
        """Whether it folds. Promoted weights go to the FP8 tensor cores as they are stored."""
        return self.operand == E4M3 and not self.weights.is_promoted

    @property
    def token_lines(self) -> int:
        """Swizzled ones, of a token in a stage."""
        return self.operand.bits // 8

    @property
    def gain(self) -> int:
        """The sums are this many powers of two too small."""
        return self.weights.gain_as(self.operand)

    @property
    def uses_wgmma(self) -> bool:
        return not self.portable and self.tile_tokens > 8

    @property
    def weight_tiles(self) -> int:
        return 1 + self.stacked

    @property
    def has_own_table(self) -> bool:
        """So that no launch need come before it."""
        return self.is_grouped and self.in_place

    @property
    def producers_come_first(self) -> bool:
        return self.has_own_table

    @property
    def consumer_groups(self) -> int:
        """They take the k-tiles in turn. Unless the MMAs are wide, one cannot keep the SM issuing."""
        return 1 + (self.paired if self.is_grouped else self.tile_tokens <= 16)

    @property
    def ctas_per_sm(self) -> int:
        """Exact tiles of over 48 tokens lack the registers for two, and so does fp8 with outliers."""
        is_large = self.tile_tokens > 48 or (
            self.weights.bits == 8 and self.weights.has_outliers(self.operand)
        )
        return 2 if self.is_grouped and self.consumer_groups == 1 and (self.is_fast or not is_large) else 1

    @property
    def consumer_warps(self) -> int:
        return self.consumer_groups * CONSUMER_GROUP_WARPS

    @property
    def reordering_warps(self) -> int:
        return 4 if self.in_place else 0

    @property
    def helper_warps(self) -> int:
        """Those that fill a part of each stage: reordered tokens, or scales that TMA cannot copy."""
        return self.reordering_warps + self.weights.gathers_scales

    @property
    def threads(self) -> int:
        """Stacked consumers take registers from the producer, for which that needs a whole warpgroup."""
        return 32 * (self.consumer_warps + (4 if self.stacked else 1 + self.helper_warps))

    @property
    def note_readers(self) -> int:
        return self.consumer_warps + self.helper_warps

    @property
    def is_streamed(self) -> bool:
        """The fast loop is quicker if L2 does not fetch ahead."""
        return not self.is_fast

    @property
    def fetch_bytes(self) -> int:
        """What L2 fetches of a weight at a time."""
        return 256 if self.is_streamed else 128

    @property
    def box_tokens(self) -> int:
        return 32 if self.is_fast else self.tile_tokens

    @property
    def batch_lines(self) -> int:
        """Of sums, which pass through shared memory at a time: what the registers have room for."""
        if self.is_fast:
            return 16 * self.consumer_groups
        return {32: 16, 48: 16, STACKED_TILE_TOKENS: 32}.get(self.tile_tokens, self.tile_tokens)

    @property
    def token_bytes(self) -> int:
        return self.tile_tokens * TILE_K * self.operand.bits // 8

    @property
    def weight_bytes(self) -> int:
        return TILE_WEIGHTS * self.weights.line_bytes

    @property
    def sums_bytes(self) -> int:
        """Beside the stages. A second consumer group's sums pass through them all at once."""
        return self.is_grouped * (self.tile_tokens if self.paired else self.batch_lines) * SUMS_PITCH

    @property
    def table_bytes(self) -> int:
        return self.has_own_table * OWN_TABLE_BYTES + self.is_fast * FOLD_TABLE_BYTES

    @property
    def stages(self) -> int:
        """A multiple of `consumer_groups`, so that every phase of a stage goes to the same consumer group.

        A grouped kernel is slower with more than four a consumer group: they only queue up at the memory.
        """
        is_small = self.portable and not self.stacked
        whole = SMALL_SHARED_BYTES if is_small else SHARED_BYTES // self.ctas_per_sm
        room = whole - BARRIER_BYTES - self.sums_bytes - self.table_bytes
        stage = self.token_bytes + self.weight_tiles * (self.weight_bytes + self.weights.scale_bytes)
        each = room // stage // self.consumer_groups
        return self.consumer_groups * (min(each, 4) if self.is_grouped else each)

    @property
    def landings(self) -> int:
        """Barriers for tokens that TMA brings to be reordered. Every phase of one goes to the same warp."""
        is_needed = self.in_place and not self.is_grouped
        return self.stages + -self.stages % self.reordering_warps if is_needed else 0

    @property
    def weight_offset(self) -> int:
        return self.stages * self.token_bytes

    @property
    def scale_offset(self) -> int:
        return self.weight_offset + self.stages * self.weight_tiles * self.weight_bytes

    @property
    def barrier_offset(self) -> int:
        return self.scale_offset + self.stages * self.weight_tiles * self.weights.scale_bytes

    @property
    def sums_offset(self) -> int:
        return self.barrier_offset + BARRIER_BYTES

    @property
    def table_offset(self) -> int:
        return self.sums_offset + self.sums_bytes

    fold_table_offset = table_offset

    @property
    def used_bytes(self) -> int:
        return self.table_offset + self.table_bytes

    @property
    def shared_bytes(self) -> int:
        """No room for one more grouped CTA, or a launch that starts early would crowd the first free SMs."""
        is_padded = self.is_grouped and not self.portable
        return max(self.used_bytes, is_padded * _SM_SHARED_BYTES // (self.ctas_per_sm + 1))
