"""What is fixed when the kernels that run before a GEMM are compiled."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.arguments import Bytes
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, Blocking, Number
from gemm_amax_kernels.config.schedulers import Groups
from gemm_amax_kernels.config.weights import ScaledWeights, Weights


class TileList(NamedTuple):
    """For a pass that `lists_tiles`: the arguments of the table's own launch. It clears this amax instead."""

    ends: Bytes
    table: Bytes
    amax: Bytes
    groups: Groups


NO_TILES = TileList(Bytes(0), Bytes(0), Bytes(0), Groups(0, 0, 0))


@dataclass(frozen=True)
class TokensConfig:
    """`source` is how A is stored. `weight_bits` decides the order of K, unless it is `NATURAL_ORDER`."""

    source: Blocking | Number
    weight_bits: int
    lists_tiles: bool = False

    module: ClassVar[str] = "gemm_amax_kernels.passes.tokens"

    @property
    def name(self) -> str:
        order = f"_for_fp{self.weight_bits}" * bool(self.weight_bits)
        return f"tokens_{self.source.name}{order}" + "_and_tiles" * self.lists_tiles


@dataclass(frozen=True)
class TableConfig:
    module: ClassVar[str] = "gemm_amax_kernels.scheduler.grouped.table"
    name: ClassVar[str] = "grouped_table"


@dataclass(frozen=True)
class ClearConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.clear"
    name: ClassVar[str] = "grouped_clear"


@dataclass(frozen=True)
class DecodeConfig:
    """`source` is how B is stored, and A too if it `has_a`."""

    source: Blocking | Weights
    output: Number = BF16
    has_a: bool = True

    module: ClassVar[str] = "gemm_amax_kernels.passes.decode"

    @property
    def name(self) -> str:
        return f"decode_{self.source.name}" + ("" if self.has_a else f"_weights_to_{self.output.name}")

    @property
    def weights(self) -> Weights:
        """A `Blocking` leaves the flavour of fp8 to run time, so e4m3 stands for both."""
        source = self.source
        if isinstance(source, Blocking):
            return ScaledWeights(source, E2M1 if source.bits == 4 else E4M3)
        return source


@dataclass(frozen=True)
class PaddingConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.padding"
    name: ClassVar[str] = "clear_scale_padding"


@dataclass(frozen=True)
class RealignConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.realign"
    name: ClassVar[str] = "grouped_realign"
