"""What the kernels ask of a format, and the table of formats."""

from collections.abc import Callable
from typing import ClassVar, Protocol

from cutlass import Int32, Int64

from gemm_amax_kernels.config.formats import Blocking, Number
from gemm_amax_kernels.config.narrow import GroupwiseWeights
from gemm_amax_kernels.formats.block_scaled import BlockScaled
from gemm_amax_kernels.formats.deepspeed import DeepSpeed
from gemm_amax_kernels.formats.squares import Matrix, Square


class WeightFormat(Protocol):
    decoding_ctas_per_sm: ClassVar[int]  # as many as leave a thread the registers for its square
    is_one_n_major_matrix: ClassVar[bool]  # or else the layout and the batch are learnt at run time

    def scales_at(self, address: Int64, group: Int32) -> tuple:
        """What it takes to find an element's scale."""

    def decode_square(self, matrix: Matrix, k: Int32, square: Square, output: Number) -> None:
        """From global memory, into `squares.store_rows`."""


_FORMATS: dict[type, Callable[..., WeightFormat]] = {Blocking: BlockScaled, GroupwiseWeights: DeepSpeed}


def format_of(stored: Blocking | GroupwiseWeights) -> WeightFormat:
    return _FORMATS[type(stored)](stored)
