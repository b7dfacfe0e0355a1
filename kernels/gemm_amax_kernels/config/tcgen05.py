"""What is fixed when a Blackwell kernel is compiled, and its plans for shared and tensor memory."""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.formats import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    ATOM_ROWS,
    TERM_BYTES,
    Blocking,
    Number,
    ceil_div,
)
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.schedulers import Scheduler

SWAPPED_TILE_TOKENS = (8, 32, 128)
SHARED_MEMORY_BYTES = 227 * 1024
TENSOR_MEMORY_COLUMNS = 512  # each of 128 lanes × 32 bits
CTA_ROWS = 128  # one row of C for each lane
STAGE_K_BYTES = 128  # of a row of A or B, in one stage
MMA_K_BYTES = 32  # and in one instruction
MMAS_PER_STAGE = STAGE_K_BYTES // MMA_K_BYTES
ATOM_COLUMNS = 4  # of tensor memory, for an atom of scales
CHUNK_COLUMNS = 32  # that the epilogue reads at a time
EPILOGUE_WARPS = 4  # a warp can reach only its own quarter of the lanes
WARP_ROWS = 32
CONTROL_BYTES = 256
PADDED_ALIGNMENT = 32  # what TMA asks of the address and the strides of elements that it pads


@dataclass(frozen=True)
class OperandTile:
    """A CTA's rows of A or B in one stage. It is `panels` × `lines` swizzled lines, as they lie in memory.

    Beside fp8, fp4 `is_padded` to the same size: TMA leaves a gap of 8 bytes after every 16 elements.
    """

    rows: int
    k_major: bool
    is_padded: bool = False

    @property
    def bytes(self) -> int:
        return self.rows * STAGE_K_BYTES

    @property
    def copied_bytes(self) -> int:
        """A barrier counts what TMA has read."""
        return self.bytes // 2 if self.is_padded else self.bytes

    @property
    def line_bytes(self) -> int:
        return STAGE_K_BYTES if self.k_major else min(self.rows, 128)

    @property
    def lines(self) -> int:
        return self.rows if self.k_major else STAGE_K_BYTES

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.line_bytes

    @property
    def panels(self) -> int:
        return self.bytes // self.panel_bytes

    @property
    def bytes_per_mma(self) -> int:
        """How far the next instruction's part of the tile starts from this one's."""
        return MMA_K_BYTES if self.k_major else MMA_K_BYTES * self.line_bytes


@dataclass(frozen=True)
class TensorMemoryPlan:
    """Two accumulators, then A's scales, then B's.

    Two accumulators of 256 columns would leave the scales no room, so they share `overlap` columns:
    the last of the first and the first of the second. The epilogue reads those before the rest.
    """

    tile_n: int
    atoms: int  # along K, in one stage

    @property
    def b_strips(self) -> int:
        return ceil_div(self.tile_n, ATOM_ROWS)

    @property
    def scale_columns(self) -> int:
        return self.atoms * ATOM_COLUMNS * (1 + self.b_strips)

    @property
    def overlap(self) -> int:
        excess = max(0, 2 * self.tile_n + self.scale_columns - TENSOR_MEMORY_COLUMNS)
        return ceil_div(excess, CHUNK_COLUMNS) * CHUNK_COLUMNS

    @property
    def second_accumulator(self) -> int:
        return self.tile_n - self.overlap

    @property
    def handover_stages(self) -> int:
        """How many accumulators the MMA may fill before it hears from the epilogue."""
        return 1 if self.overlap else 2

    @property
    def chunks_before_release(self) -> int:
        return (self.overlap or self.tile_n) // CHUNK_COLUMNS

    def a_scales(self, atom: int) -> int:
        return self.second_accumulator + self.tile_n + atom * ATOM_COLUMNS

    def b_scales(self, atom: int) -> int:
        """An instruction wants the atoms of all its N rows side by side."""
        return self.a_scales(self.atoms) + atom * ATOM_COLUMNS * self.b_strips


@dataclass(frozen=True)
class Tcgen05Config(GemmConfig):
    """A is the operand on the MMA's side of M. Under split-K that is the weights, and the tokens are its B.

    Shared memory holds, in order: elements, C's staging, scales, the columns' terms, and control. Under
    split-K, the CTA's sums take the place of the stages at the end. With no `output`, C's type is learnt at
    run time.
    """

    blocking: Blocking
    output: Number | None
    tile_m: int
    tile_n: int
    a_k_major: bool = True
    b_k_major: bool = True
    padded: str = ""  # "a" or "b", if that operand is MXFP4 under a `blocking` of MXFP8
    scheduler: Scheduler = field(default=Scheduler.STATIC, kw_only=True)

    mainloop: ClassVar[str] = "tcgen05"
    cta_rows: ClassVar[int] = CTA_ROWS
    consumer_groups: ClassVar[int] = 1  # as split-K's epilogue counts its warps
    consumer_warps: ClassVar[int] = EPILOGUE_WARPS

    @property
    def options(self) -> str:
        operands = self.blocking.name + "_by_mxfp4" * bool(self.padded)
        if self.output is None:
            return (
                f"{operands}_{self.tile_n}" if self.is_swapped else f"{operands}_{self.tile_m}x{self.tile_n}"
            )
        majors = ("k" if self.a_k_major else "m") + ("k" if self.b_k_major else "n")
        return f"{operands}_{majors}_{self.tile_m}x{self.tile_n}_{self.output.name}"

    @property
    def is_swapped(self) -> bool:
        """Cᵀ = B·Aᵀ, since an MMA always has 128 rows, but may have as few as 8 columns."""
        return self.scheduler is Scheduler.SPLIT_K

    @property
    def tile_tokens(self) -> int:
        return self.tile_n if self.is_swapped else self.tile_m

    @property
    def ctas_per_mma(self) -> int:
        """A pair of CTAs splits A's rows, B's rows and C's rows. Both need all of B's scales."""
        return self.tile_m // CTA_ROWS

    @property
    def a_tile(self) -> OperandTile:
        return OperandTile(CTA_ROWS, self.a_k_major, self.padded == "a")

    @property
    def b_tile(self) -> OperandTile:
        return OperandTile(self.tile_n // self.ctas_per_mma, self.b_k_major, self.padded == "b")

    @property
    def tile_k(self) -> int:
        return STAGE_K_BYTES * 8 // self.blocking.bits

    @property
    def tensor_memory(self) -> TensorMemoryPlan:
        return TensorMemoryPlan(self.tile_n, atoms=self.tile_k // self.blocking.size // ATOM_BLOCKS)

    @property
    def strip_bytes(self) -> int:
        """A strip is the scales of 128 rows in one stage. A stage has one of A, then one or two of B."""
        return self.tensor_memory.atoms * ATOM_BYTES

    @property
    def b_strips(self) -> int:
        return self.tensor_memory.b_strips

    @property
    def element_bytes(self) -> int:
        return self.a_tile.bytes + self.b_tile.bytes

    @property
    def scale_bytes(self) -> int:
        return (1 + self.b_strips) * self.strip_bytes

    @property
    def box_line_bytes(self) -> int:
        """Of C, if TMA stores it. Lines of 128 bytes would cost MXFP8 a stage, so only float32 gets them."""
        return max(64, CHUNK_COLUMNS * self.output.bits // 8) if self.output else 0

    @property
    def staging_bytes(self) -> int:
        """Two boxes for each warp."""
        return 2 * CTA_ROWS * self.box_line_bytes

    @property
    def stages(self) -> int:
        reserved = self.staging_bytes + self.tile_n * TERM_BYTES + CONTROL_BYTES
        return (SHARED_MEMORY_BYTES - reserved) // (self.element_bytes + self.scale_bytes)

    @property
    def staging_offset(self) -> int:
        return self.stages * self.element_bytes

    @property
    def scale_offset(self) -> int:
        return self.staging_offset + self.staging_bytes

    @property
    def terms_offset(self) -> int:
        return self.scale_offset + self.stages * self.scale_bytes

    @property
    def control_offset(self) -> int:
        return self.terms_offset + self.tile_n * TERM_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + CONTROL_BYTES


class Atoms(NamedTuple):
    """How many the operands' scales have, and the blocks in a row."""

    of_a: int
    of_b: int
    blocks: int
