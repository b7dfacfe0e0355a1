"""What is fixed when the ragged kernels are compiled, and what they learn at run time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.arguments import Bytes, ScaleRule, Strides
from gemm_amax_kernels.config.formats import E4M3, TERM_BYTES, Number, ceil_div
from gemm_amax_kernels.config.narrow import (
    BARRIER_BYTES,
    SHARED_BYTES,
    SMALL_SHARED_BYTES,
    SUMS_PITCH,
    TILE_WEIGHTS,
    StreamConfig,
)
from gemm_amax_kernels.config.weights import FOLD_TABLE_BYTES, ScaledWeights
from gemm_amax_kernels.config.wide import MATH_WARPS, WideConfig

ENTRY_BYTES = 16  # in the table of tiles
LANE_COLUMNS = 4  # of C, which a lane stores at once
_SWIZZLE_BYTES = 1024
_SM_SHARED_BYTES = 228 * 1024  # on Hopper


class Groups(NamedTuple):
    """What the table is made from, besides the groups' ends. A token takes `parts` lines."""

    experts: int
    rows: int
    parts: int
    tile_lines: int

    @property
    def most_tiles(self) -> int:
        """Each group, and the rows past the last, can end in a tile with one line."""
        spare = min(self.rows, self.experts + 1) * (self.tile_lines - 1)
        return ceil_div(self.rows * self.parts + spare + 1, self.tile_lines) - 1

    @property
    def table_bytes(self) -> int:
        return (1 + self.most_tiles) * ENTRY_BYTES


class Pitches(NamedTuple):
    """From one expert's terms to the next's, or 0."""

    b_global: Bytes
    bias: Bytes


class Work(NamedTuple):
    ctas: int
    across: int  # the most tiles of weights that an expert's rows can touch
    parts: int
    token_bytes: int  # of a line
    token_strides: Strides
    weight_strides: Strides
    pitches: Pitches


class Target(NamedTuple):
    """Where C goes. With `scales` it is quantized: by `rule`, or as NVFP4 if there is a `bound` on it."""

    c: Bytes
    line: Bytes
    output: int  # an index into `formats.OUTPUTS`
    amax: Bytes
    scales: Bytes
    bound: Bytes
    global_scale: Bytes
    rule: ScaleRule


@dataclass(frozen=True)
class NarrowConfig(StreamConfig):
    """The stages stay in use from tile to tile, so the sums have a place of their own, after the barriers.

    A second CTA on the SM does what a second crew would, and also hides the first one's epilogue. `two_crews`
    are quicker if the tiles are few, or if their rows end inside a fetch of L2's.
    """

    weights: ScaledWeights
    two_crews: bool = False

    module: ClassVar[str] = "gemm_amax_kernels.gemm.grouped_narrow"

    @property
    def name(self) -> str:
        return f"ragged_{super().name}" + "_two_crews" * self.two_crews

    @property
    def is_fast(self) -> bool:
        return self.operand == E4M3

    @property
    def is_streamed(self) -> bool:
        """The fast loop is quicker if L2 does not fetch ahead."""
        return not self.is_fast

    @property
    def fetch_bytes(self) -> int:
        """What L2 fetches of a weight at a time."""
        return 256 if self.is_streamed else 128

    @property
    def gain(self) -> int:
        return self.weights.gain_as(self.operand)

    @property
    def crews(self) -> int:
        return 1 + self.two_crews

    @property
    def ctas_per_sm(self) -> int:
        """Wider tiles lack the registers."""
        return 2 if self.tile_tokens <= 48 and not self.two_crews else 1

    @property
    def note_readers(self) -> int:
        return self.math_warps + self.reordering_warps

    @property
    def box_tokens(self) -> int:
        return self.tile_tokens

    @property
    def batch_lines(self) -> int:
        """Of sums, which pass through shared memory at a time: what the registers have room for."""
        return 16 if self.tile_tokens in (32, 48) else self.tile_tokens

    @property
    def sums_bytes(self) -> int:
        """A second crew's sums pass through them all at once."""
        return (self.tile_tokens if self.two_crews else self.batch_lines) * SUMS_PITCH

    @property
    def room_for_stages(self) -> int:
        whole = SMALL_SHARED_BYTES if self.portable else SHARED_BYTES // self.ctas_per_sm
        return whole - BARRIER_BYTES - self.sums_bytes

    @property
    def stages(self) -> int:
        """More are slower: they only queue up at the memory."""
        return min(super().stages, 4 * self.crews)

    @property
    def sums_offset(self) -> int:
        return self.barrier_offset + BARRIER_BYTES

    @property
    def used_bytes(self) -> int:
        return self.sums_offset + self.sums_bytes

    @property
    def shared_bytes(self) -> int:
        """No room for one more CTA, or a launch that starts early would crowd the SMs that are free first."""
        return max(self.used_bytes, 0 if self.portable else _SM_SHARED_BYTES // (self.ctas_per_sm + 1))


@dataclass(frozen=True)
class InPlaceConfig(NarrowConfig):
    """For tiles of 8 tokens. The table follows the sums."""

    in_place: bool = True

    module: ClassVar[str] = "gemm_amax_kernels.gemm.grouped_in_place"
    all_lanes_arrive: ClassVar[bool] = True  # or racecheck does not see what orders the next stores of tokens
    table_bytes: ClassVar[int] = 1024 * ENTRY_BYTES

    @property
    def room_for_stages(self) -> int:
        return super().room_for_stages - self.table_bytes

    @property
    def table_offset(self) -> int:
        return self.sums_offset + self.sums_bytes

    @property
    def used_bytes(self) -> int:
        return self.table_offset + self.table_bytes


@dataclass(frozen=True)
class NarrowFastConfig(NarrowConfig):
    """The table that folds fp4 follows the sums."""

    tile_tokens: int = 64
    operand: Number = E4M3

    widths: ClassVar[tuple[int, ...]] = (16, 24, 32, 40, 48, 64)
    box_tokens: ClassVar[int] = 32

    @property
    def batch_lines(self) -> int:
        return 16 * self.crews

    @property
    def ctas_per_sm(self) -> int:
        return 2 // self.crews

    @property
    def room_for_stages(self) -> int:
        return super().room_for_stages - FOLD_TABLE_BYTES

    @property
    def fold_table_offset(self) -> int:
        return self.sums_offset + self.sums_bytes

    @property
    def used_bytes(self) -> int:
        return self.fold_table_offset + FOLD_TABLE_BYTES


@dataclass(frozen=True)
class FinishingConfig(WideConfig):
    """It ends in `pairs`. Its staging holds the `block_lines`, and all that no stage can use."""

    sums_offset: ClassVar[int] = 0
    block_lines: ClassVar[int] = 128  # of an MXFP8 C at a time, one for each thread of a warpgroup

    @property
    def batch_lines(self) -> int:
        """Of sums. Fewer are a little slower, but not as much as a stage less would be."""
        return 64 if self.staging_bytes >= 64 * SUMS_PITCH else 48

    @property
    def box_lines(self) -> int:
        """Of a bfloat16 C. The staging holds two boxes, and they need be no more than the tile."""
        return min(self.staging_bytes // (4 * TILE_WEIGHTS), self.tile_tokens // 2) & -8

    @property
    def staging_bytes(self) -> int:
        least = self.block_lines * TILE_WEIGHTS // 2 * 4  # float32, after a gate
        return (least + (self.room - least) % self.stage_bytes) // _SWIZZLE_BYTES * _SWIZZLE_BYTES


@dataclass(frozen=True)
class RaggedWideConfig(FinishingConfig):
    """A full tile is a little over 256 tokens, so that groups of about a power of two end in no sliver."""

    tile_tokens: int = 288

    module: ClassVar[str] = "gemm_amax_kernels.gemm.grouped_wide"
    decodes_ahead: ClassVar[bool] = True
    cluster: ClassVar[int] = 1
    box_tokens: ClassVar[int] = 32
    scouts: ClassVar[int] = 3
    note_readers: ClassVar[int] = MATH_WARPS + scouts

    @property
    def name(self) -> str:
        return f"ragged_{super().name}"

    @property
    def widths(self) -> tuple[int, ...]:
        """With as many as the fast loop has, the exact one would spill."""
        between = (208, 240, 272) if self.is_fast else ()
        return tuple(sorted((96, 144, 192, 224, 256, 288, *between)))

    @property
    def scouts_bytes(self) -> int:
        """Four barriers, the columns' terms, the tokens' scales, and each scout's byte for each weight."""
        return 32 + TILE_WEIGHTS * (TERM_BYTES + self.scouts) + 4 * self.tile_tokens

    @property
    def room(self) -> int:
        return super().room - self.scouts_bytes

    @property
    def scouts_offset(self) -> int:
        return super().shared_bytes

    @property
    def shared_bytes(self) -> int:
        return self.scouts_offset + self.scouts_bytes


RaggedConfig = NarrowConfig | RaggedWideConfig
