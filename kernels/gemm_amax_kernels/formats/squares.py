"""Reading and writing the 8 × 8 values that a thread of the decoding pass has."""

from collections.abc import Iterable
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.config.arguments import Layout, Strides

SQUARE = 8


class DecodeArguments(NamedTuple):
    """One operand, and where it goes. `scales` is what its format's `scales_at` returns."""

    elements: Int64
    scales: tuple
    decoded: Int64
    rows: Int32
    layout: Layout
    decoded_strides: Strides


class Square(NamedTuple):
    """A thread's first row and first k."""

    row: Int32
    k: Int32
    batch: Int32


def _load_lines(
    matrix: DecodeArguments, first: Int32, lines: Int32, byte: Int32, size: int, batch: Int32
) -> list[Uint32]:
    """`size` bytes from each of 8 lines. Past the last line it repeats that one, to no effect on C."""
    words = []
    for index in range(SQUARE):
        line = cutlass.min(first + index, lines - 1)
        address = memory.line_address(matrix.elements, matrix.layout.strides, line, batch)
        words += memory.load("global.nc", address + Int64(byte), size)
    return words


def load_rows(matrix: DecodeArguments, square: Square, bits: int) -> list[Uint32]:
    size = SQUARE * bits // 8
    return _load_lines(matrix, square.row, matrix.rows, (square.k >> 3) * size, size, square.batch)


def load_columns(matrix: DecodeArguments, k: Int32, square: Square) -> list[Uint32]:
    """What `load_rows` gives, from an M- or N-major operand."""
    words = _load_lines(matrix, square.k, k, square.row, SQUARE, square.batch)
    rows = []
    for half in (words[0::2], words[1::2]):
        for early, late in zip(
            convert.transpose_bytes(half[:4]), convert.transpose_bytes(half[4:]), strict=True
        ):
            rows += [early, late]
    return rows


def store_rows(matrix: DecodeArguments, square: Square, rows: Iterable[list[Uint32]]) -> None:
    """Each is four pairs of 16-bit values."""
    first = memory.line_address(matrix.decoded, matrix.decoded_strides, square.row, square.batch)
    first += Int64(square.k * 2)
    for index, pairs in enumerate(rows):
        address = first + index * matrix.decoded_strides.line
        memory.store("global", address, pairs, 2 * SQUARE, when=square.row + index < matrix.rows)
