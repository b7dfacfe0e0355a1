"""What is fixed when the wide kernel is compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.formats import ATOM_BYTES, BF16, E4M3, F16, TERM_BYTES, Number, ceil_div
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.narrow import SUMS_PITCH, TILE_WEIGHTS
from gemm_amax_kernels.config.schedulers import Scheduler
from gemm_amax_kernels.config.weights import FOLD_TABLE_BYTES, TILE_K, Fp8BlockWeights, ScaledWeights

TILE_TOKENS = (128, 160, 208, 256)  # each about a quarter more than the last
# One more for the commonest product. On an H200 it gains 6% where it is chosen.
BF16_TILE_TOKENS = (128, 160, 192, 208, 256)
FRACTIONS_TILE_TOKENS = {BF16: (128, 208, 256), F16: (208,)}
TRANSPOSED_TILE_TOKENS = (128, 208, 256)
CHUNKED_TILE_TOKENS = 160  # the most with two sets of accumulators
GROUPED_TILE_TOKENS = 288  # a little over 256, so that groups of about a power of two end in no sliver
PAIR = 2  # the CTAs of a cluster. They have the same tokens, and neighbouring weights.
CONSUMER_WARPS = 8  # 16 weights each
_REGISTERS_FOR_THREE = 504  # a thread of each warpgroup together
_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES, _LINE_BYTES, _SWIZZLE_BYTES = 256, 128, 1024
NOTE_BYTES = 16
NOTES = 16  # Under stream-K, the producer can be ahead by a work tile for each stage, and one more.


@dataclass(frozen=True)
class WideConfig(GemmConfig):
    """Shared memory holds, in order: C's staging, the stages' tokens, weights and scales, a table, barriers.

    What the producer and the scouts tell the consumer warps comes last. A stage has one 128-byte line of each
    token. `operand` is what the tensor cores multiply.
    """

    weights: ScaledWeights
    tile_tokens: int
    operand: Number = BF16
    chunked: bool = False  # whether it adds up chunks of K as the narrow kernel adds its splits
    has_fractions: bool = False  # whether each four scale bytes are really a float32: see `formats.fp8_block`
    scheduler: Scheduler = field(default=Scheduler.STREAM_K, kw_only=True)

    mainloop: ClassVar[str] = "wide"
    ctas_per_sm: ClassVar[int] = 1
    weight_tiles: ClassVar[int] = 1
    sums_offset: ClassVar[int] = 0  # A fused epilogue's lines of sums lie in C's staging.
    block_lines: ClassVar[int] = 128  # of an MXFP8 C at a time, one for each thread of a warpgroup

    @property
    def options(self) -> str:
        weights = Fp8BlockWeights() if self.has_fractions else self.weights
        return f"{weights.name}_{self.operand.name}_{self.tile_tokens}" + "_chunked" * self.chunked

    @property
    def cluster(self) -> int:
        """Grouped CTAs share no tokens. So each can claim its own tiles, and an odd count idles none."""
        return 1 if self.is_grouped else PAIR

    @property
    def scouts(self) -> int:
        return 3 if self.is_grouped else 0

    @property
    def note_readers(self) -> int:
        return CONSUMER_WARPS + self.scouts

    @property
    def is_short_of_registers(self) -> bool:
        """Stream-K's numbers and a fused epilogue's do not both fit beside the accumulators."""
        return self.is_fused and not self.is_grouped

    @property
    def widths(self) -> tuple[int, ...]:
        """Of a grouped tile's MMAs. With as many as the fast loop has, the exact one would spill."""
        if self.weights.has_outliers(self.operand):  # which make each loop long
            return 96, 192, 288
        if self.has_fractions:
            return 96, 144, 192, 256, 288
        between = (208, 240, 272) if self.is_fast else ()
        return tuple(sorted((96, 144, 192, 224, 256, 288, *between)))

    @property
    def is_fast(self) -> bool:
        return self.operand == E4M3

    @property
    def reordered(self) -> bool:
        """Whether a pass puts 16-bit tokens in the narrow loop's order, for a third fewer instructions.

        On an H200 that gains 8% with 160 tokens, and nothing from 208 on, where the MMAs hide the decoding.
        """
        has_a_choice = not (self.is_fast or self.has_fractions or self.weights.is_transposed)
        return has_a_choice and self.tile_tokens < 208

    @property
    def gain(self) -> int:
        """The sums are this many powers of two too small."""
        return self.weights.gain_as(self.operand)

    @property
    def box_tokens(self) -> int:
        return 32 if self.is_grouped else self.tile_tokens // PAIR

    @property
    def producer_registers(self) -> int:
        """The producer's warpgroup gives what it can spare to the two that hold accumulators."""
        needs_more = self.is_fast or (self.weights.has_outliers(self.operand) and not self.is_grouped)
        return 24 if self.tile_tokens >= max(TILE_TOKENS) and needs_more else 40

    @property
    def consumer_registers(self) -> int:
        return (_REGISTERS_FOR_THREE - self.producer_registers) // 2

    @property
    def stage_k(self) -> int:
        return _LINE_BYTES * 8 // self.operand.bits

    @property
    def stages_per_k_tile(self) -> int:
        return TILE_K // self.stage_k

    @property
    def weight_line_bytes(self) -> int:
        return self.weights.line_bytes if self.reordered else self.stage_k * self.weights.bits // 8

    @property
    def scale_bytes(self) -> int:
        """A whole atom, also where the stage needs only half of it."""
        return self.weights.scale_bytes if self.reordered or self.weights.is_transposed else ATOM_BYTES

    @property
    def stages_per_slot(self) -> int:
        """A slot has weights and their scales. A whole k-tile's come with its first stage."""
        return self.stages_per_k_tile if self.reordered else 1

    @property
    def slots(self) -> int:
        return ceil_div(self.stages, self.stages_per_slot)

    @property
    def token_bytes(self) -> int:
        return self.tile_tokens * _LINE_BYTES

    @property
    def weight_bytes(self) -> int:
        return TILE_WEIGHTS * self.weight_line_bytes

    @property
    def stage_bytes(self) -> int:
        return self.token_bytes + self.weight_bytes + self.scale_bytes

    @property
    def messages_bytes(self) -> int:
        """The scouts' are four barriers, the columns' terms, the tokens' scales, and a byte a weight."""
        if self.scouts:
            return 32 + TILE_WEIGHTS * (TERM_BYTES + self.scouts) + 4 * self.tile_tokens
        return self.is_short_of_registers * NOTES * NOTE_BYTES

    @property
    def room(self) -> int:
        """For the staging and the stages."""
        return _SHARED_BYTES - FOLD_TABLE_BYTES - _BARRIER_BYTES - self.messages_bytes

    @property
    def staging_bytes(self) -> int:
        """A tile of a 16-bit C. A fused epilogue takes its `block_lines`, and all that no stage can use."""
        if not self.is_fused:
            return 2 * TILE_WEIGHTS * self.tile_tokens
        least = self.block_lines * TILE_WEIGHTS // 2 * 4  # float32, after a gate
        return (self.room - self._ring_bytes(self._stages_in(self.room - least))) & -_SWIZZLE_BYTES

    @property
    def batch_lines(self) -> int:
        """Of sums. On an H200, 48 cost a fast product 4 to 5%, so they serve only where they gain a stage."""
        return 64 if self.staging_bytes >= 64 * SUMS_PITCH else 48

    @property
    def box_lines(self) -> int:
        """Of a fused bfloat16 C. The staging holds two boxes, and they need be no more than the tile."""
        return min(self.staging_bytes // (4 * TILE_WEIGHTS), self.tile_tokens // 2) & -8

    @property
    def stages(self) -> int:
        return self._stages_in(self.room - self.staging_bytes)

    def _stages_in(self, room: int) -> int:
        return max(count for count in range(room // self.token_bytes + 1) if self._ring_bytes(count) <= room)

    def _ring_bytes(self, stages: int) -> int:
        slots = ceil_div(stages, self.stages_per_slot)
        return stages * self.token_bytes + slots * (self.weight_bytes + self.scale_bytes)

    @property
    def fold_table_offset(self) -> int:
        return self.staging_bytes + self._ring_bytes(self.stages)

    @property
    def barrier_offset(self) -> int:
        return self.fold_table_offset + FOLD_TABLE_BYTES

    @property
    def messages_offset(self) -> int:
        return self.barrier_offset + _BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.messages_offset + self.messages_bytes
