"""DeepSpeed's (K, N) fp8 weights, with a float32 scale for each group of consecutive bytes."""

from dataclasses import dataclass
from typing import ClassVar

from cutlass import Boolean, Float32, Int32, Int64

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.config.formats import Number
from gemm_amax_kernels.config.narrow import GroupwiseWeights
from gemm_amax_kernels.formats import groupwise, squares
from gemm_amax_kernels.formats.squares import SQUARE, Matrix, Square


@dataclass(frozen=True)
class DeepSpeed:
    weights: GroupwiseWeights

    decoding_ctas_per_sm: ClassVar[int] = 2
    is_one_n_major_matrix: ClassVar[bool] = True

    def scales_at(self, address: Int64, group: Int32) -> tuple[Int64, Int32]:
        return address, group

    def decode_square(self, matrix: Matrix, k: Int32, square: Square, output: Number) -> None:
        lines = [
            self._scale_line(matrix, square.k + each, square.row, square.k + each < k)
            for each in range(SQUARE)
        ]
        squares.store_rows(
            matrix, square, (convert.narrow(list(row), output) for row in zip(*lines, strict=True))
        )

    def _scale_line(self, matrix: Matrix, k: Int32, n: Int32, exists: Boolean) -> list[Float32]:
        """Eight values at one k, which share a scale."""
        (scales, group), byte = matrix.scales, self.weights.byte
        words = memory.load(
            "global.nc", matrix.elements + Int64(k) * Int64(matrix.rows) + Int64(n), SQUARE, exists
        )
        (scale,) = memory.load(
            "global.nc", groupwise.scale_address(scales, k, n, matrix.rows, group), 4, exists
        )
        return [
            convert.multiply(value, scale.bitcast(Float32))
            for word in words
            for value in groupwise.widen(word, byte)
        ]
