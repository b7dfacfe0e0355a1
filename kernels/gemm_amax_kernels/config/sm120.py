"""What is fixed when the kernel for SM120's block-scaled tensor cores is compiled."""

from dataclasses import dataclass, field
from typing import ClassVar

from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import ATOM_BYTES, E2M1, E4M3, E5M2, OUTPUTS, Blocking, Number
from gemm_amax_kernels.config.narrow import SMALL_SHARED_BYTES


@dataclass(frozen=True, kw_only=True)
class Sm120Config(DenseConfig):
    """It has the dense kernel's warps, epilogues and order of shared memory, within 99 KB.

    C's type and the flavours of fp8 are learnt at run time. A kernel that `emulates` the block-scaled MMA
    with ordinary ones runs on Hopper, and is there to test all the rest.
    """

    a: Blocking
    b: Blocking
    emulates: bool = False
    output: Number | None = None
    tile_n: int = field(default=128, init=False)

    mainloop: ClassVar[str] = "sm120"
    tile_k: ClassVar[int] = 128
    most_shared_bytes: ClassVar[int] = SMALL_SHARED_BYTES
    barrier_bytes: ClassVar[int] = 64
    box_line_bytes: ClassVar[int] = 64

    @property
    def warp_lines(self) -> int:
        """With the dense kernel's 8 lines of sums, or its boxes of 128 bytes, MXFP8 would have one stage."""
        return 4

    @property
    def options(self) -> str:
        return self.a.name + f"_by_{self.b.name}" * (self.a != self.b) + "_emulated" * self.emulates

    @property
    def elements(self) -> list[tuple[Number, Number]]:
        """The types that A and B may have."""
        of_a, of_b = ((E4M3, E5M2) if each.bits == 8 else (E2M1,) for each in (self.a, self.b))
        return [(left, right) for left in of_a for right in of_b]

    @property
    def outputs(self) -> list[Number]:
        """Of the plain epilogue."""
        return [each for each in OUTPUTS if each.bits >= self.a.bits]

    def line_bytes(self, blocking: Blocking) -> int:
        """Of a row in one stage. fp4 stays packed, also beside fp8."""
        return self.tile_k * blocking.bits // 8

    @property
    def a_bytes(self) -> int:
        return self.tile_m * self.line_bytes(self.a)

    @property
    def stage_bytes(self) -> int:
        return self.a_bytes + self.tile_n * self.line_bytes(self.b)

    @property
    def b_atoms(self) -> int:
        return self.tile_k // self.b.atom_k

    @property
    def strip_bytes(self) -> int:
        """A strip is the scales of 128 rows in one stage."""
        return self.b_atoms * ATOM_BYTES

    @property
    def a_strips(self) -> int:
        """A group's tile starts at any row."""
        return 1 + self.is_grouped

    @property
    def a_atoms(self) -> int:
        return self.a_strips * self.b_atoms
