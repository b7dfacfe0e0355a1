"""MX and NVFP4: a scale byte for each block of 16 or 32 elements along K, stored in atoms."""

from dataclasses import dataclass
from typing import ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, E5M2, Blocking, Number, ceil_div
from gemm_amax_kernels.formats import scales, squares
from gemm_amax_kernels.formats.squares import SQUARE, Matrix, Square


@dataclass(frozen=True)
class BlockScaled:
    blocking: Blocking

    decoding_ctas_per_sm: ClassVar[int] = 4
    is_one_n_major_matrix: ClassVar[bool] = False

    def scales_at(self, address: Int64, group: Int32) -> tuple[Int64]:
        return (address,)

    def decode_square(self, matrix: Matrix, k: Int32, square: Square, output: Number) -> None:
        assert output == BF16, "no other 16-bit type has the range"
        _decode_square(self.blocking, matrix, k, square)


@cute.jit
def _decode_square(blocking: Constexpr[Blocking], matrix: Matrix, k: Int32, square: Square) -> None:
    """fp8's layout and flavour are learnt at run time. All loads are in flight before the first is used."""
    if cutlass.const_expr(blocking.bits == 4):
        _scale_square(blocking, E2M1, matrix, k, square, squares.load_rows(matrix, square, 4))
    else:
        words = cute.make_rmem_tensor(SQUARE * SQUARE // 4, Uint32)
        if matrix.layout.k_major:
            _fill(words, squares.load_rows(matrix, square, 8))
        else:
            _fill(words, squares.load_columns(matrix, k, square))
        if matrix.layout.is_e5m2:
            _scale_square(blocking, E5M2, matrix, k, square, words)
        else:
            _scale_square(blocking, E4M3, matrix, k, square, words)


def _fill(registers: cute.Tensor, words: list[Uint32]) -> None:
    for index, word in enumerate(words):
        registers[index] = word


def _scale_square(
    blocking: Blocking,
    element: Number,
    matrix: Matrix,
    k: Int32,
    square: Square,
    words: cute.Tensor | list[Uint32],
) -> None:
    # The scales of 8 rows lie in one atom, 16 bytes apart, whether or not all the rows exist.
    blocks, block, count = ceil_div(k, blocking.size), square.k // blocking.size, element.bits // 4
    first = memory.scale_address(matrix.scales[0], matrix.rows, blocks, square.row, block, square.batch)
    codes = [memory.load("global.nc", first + 16 * row, 1)[0] for row in range(SQUARE)]

    def decode(row: int) -> list[Uint32]:
        pairs = convert.to_bf16x2([words[count * row + word] for word in range(count)], element)
        return scales.apply(pairs, codes[row], blocking.scale)

    squares.store_rows(matrix, square, map(decode, range(SQUARE)))
