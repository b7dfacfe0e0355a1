"""What is fixed when a quantizer is compiled, and what it learns at run time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.arguments import Strides
from gemm_amax_kernels.config.formats import Format, Number


class QuantizeInput(NamedTuple):
    """A batch of matrices, whose `rows` are counted over all of them."""

    rows: int
    k: int
    rows_per_batch: int
    strides: Strides
    rows_per_scale: int = 1  # or an atom's, if the scales are float32


@dataclass(frozen=True)
class QuantizeConfig:
    """A transposed source is contiguous along its rows rather than along K."""

    format: Format
    source: Number
    transposed: bool
    native_fp4: bool
    per_row: bool = False  # whether each row has its own amax and global scale

    module: ClassVar[str] = "gemm_amax_kernels.passes.quantize"
    thread_rows: ClassVar[int] = 4
    thread_k: ClassVar[int] = 16
    turns: ClassVar[int] = 1  # that a CTA takes at its tile, each with its own shared memory and barrier

    @property
    def turn(self) -> int:
        return 0

    @property
    def ctas_per_sm(self) -> int:
        """As many as leave a thread the registers for its values."""
        return 2 if self.source.bits == 32 else 4

    @property
    def name(self) -> str:
        source = f"{self.source.name}{'_transposed' * self.transposed}"
        return f"quantize_{source}_to_{self.format.name}{'_per_row' * self.per_row}"


@dataclass(frozen=True)
class BothWaysConfig(QuantizeConfig):
    """For one matrix with contiguous rows, and an 8-bit format."""

    transposed: bool = False
    native_fp4: bool = False

    module: ClassVar[str] = "gemm_amax_kernels.passes.both_ways"
    turns: ClassVar[int] = 2

    @property
    def turn(self) -> int:
        return int(self.transposed)

    @property
    def name(self) -> str:
        return f"{super().name}_both_ways"


@dataclass(frozen=True)
class DequantizeConfig:
    format: Format
    output: Number

    module: ClassVar[str] = "gemm_amax_kernels.passes.dequantize"

    @property
    def name(self) -> str:
        return f"dequantize_{self.format.name}_to_{self.output.name}"
