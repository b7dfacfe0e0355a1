"""What is fixed when the kernels that run before a GEMM are compiled."""

from dataclasses import dataclass
from typing import ClassVar

from gemm_amax_kernels.config.formats import Blocking, Number, WeightByte
from gemm_amax_kernels.config.rows import RowsConfig


@dataclass(frozen=True)
class TokensConfig:
    """`source` is how A is stored. `weight_bits` decides the order of K."""

    source: Blocking | Number
    weight_bits: int

    module: ClassVar[str] = "gemm_amax_kernels.passes.tokens"

    @property
    def name(self) -> str:
        return f"tokens_{self.source.name}_for_fp{self.weight_bits}"


@dataclass(frozen=True)
class TableConfig:
    module: ClassVar[str] = "gemm_amax_kernels.scheduler.grouped.table"
    name: ClassVar[str] = "ragged_table"


@dataclass(frozen=True)
class ClearConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.clear"
    name: ClassVar[str] = "ragged_clear"


@dataclass(frozen=True)
class OpeningConfig:
    tokens: TokensConfig | RowsConfig

    @property
    def module(self) -> str:
        return "gemm_amax_kernels.passes.opening_" + (
            "rows" if isinstance(self.tokens, RowsConfig) else "tokens"
        )

    @property
    def name(self) -> str:
        return f"ragged_table_and_{self.tokens.name}"


@dataclass(frozen=True)
class DecodeConfig:
    blocking: Blocking

    module: ClassVar[str] = "gemm_amax_kernels.passes.decode"

    @property
    def name(self) -> str:
        return f"decode_{self.blocking.name}"


@dataclass(frozen=True)
class DecodeGroupwiseConfig:
    byte: WeightByte
    output: Number

    module: ClassVar[str] = "gemm_amax_kernels.passes.decode_groupwise"

    @property
    def name(self) -> str:
        return f"decode_groupwise_{self.byte.value}_{self.output.name}"


@dataclass(frozen=True)
class PaddingConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.padding"
    name: ClassVar[str] = "clear_scale_padding"


@dataclass(frozen=True)
class RealignConfig:
    module: ClassVar[str] = "gemm_amax_kernels.passes.realign"
    name: ClassVar[str] = "ragged_realign"
