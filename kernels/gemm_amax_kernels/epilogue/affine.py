"""What `gemm` adds to the product: C = sum × scale + bias, with one scale and one bias for each column.
A row may have a scale too, which comes first.

An epilogue's threads each need many columns. So they fetch one or two apiece, and share them through a
table in shared memory.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.arguments import Affine
from gemm_amax_kernels.config.formats import F32, OUTPUTS, TERM_BYTES, WIDE, Number

ColumnTerms = tuple[Float32, Float32]  # a column's scale and bias
_TABLE_BARRIER = 1  # barrier 0 is the whole CTA's


def _bias_as(number: Number, affine: Affine, column: Int32) -> tuple[Boolean, Float32]:
    size = number.bits // 8
    chosen = (affine.bias != 0) & (affine.bias_type == OUTPUTS.index(number))
    words = memory.load("global", affine.bias + Int64(column) * size, size, when=chosen)
    return chosen, convert.widen(words, number)[0]


def fetch_terms(affine: Affine, column: Int32, columns: Int32, batch: Int32) -> ColumnTerms:
    """A column past the last gets the last one's terms."""
    column = cutlass.min(column, columns - 1)
    weight = (Int64(batch) * Int64(columns) + Int64(column)) * Int64(affine.b_step)
    scale = memory.load_factor(affine.a_global) * memory.load_factor(affine.b_global, weight)
    scale = scale * affine.factor * memory.load_factor(affine.alpha, column * affine.alpha_step)
    bias = Float32(0)
    for number in WIDE:
        bias = ptx.select(*_bias_as(number, affine, column), bias)
    return scale, bias


def fetch_row_scale(scales: Int64, row: Int32, rows: Int32, batch: Int32) -> Float32:
    """From one for each row of each matrix, if any. A row past the last gets the last one's."""
    return memory.load_factor(scales, Int64(batch) * Int64(rows) + Int64(cutlass.min(row, rows - 1)))


def share(table: Int32, threads: int, terms: list[ColumnTerms], columns: int) -> None:
    """Thread i gives columns i, i + threads, … The first barrier lets the last tile's readers finish."""
    cute.arch.barrier(barrier_id=_TABLE_BARRIER, number_of_threads=threads)
    for index, pair in enumerate(terms):
        column = cute.arch.thread_idx()[0] + index * threads
        words = [term.bitcast(Uint32) for term in pair]
        wanted = column < columns if threads > columns else None
        memory.store("shared", table + column * TERM_BYTES, words, TERM_BYTES, when=wanted)
    cute.arch.barrier(barrier_id=_TABLE_BARRIER, number_of_threads=threads)


def read_pair(table: Int32, column: Int32) -> tuple[ColumnTerms, ColumnTerms]:
    """The terms of an even column and of the next."""
    values = convert.widen(memory.load("shared", table + column * TERM_BYTES, 2 * TERM_BYTES), F32)
    return (values[0], values[1]), (values[2], values[3])


def apply(value: Float32, terms: ColumnTerms) -> Float32:
    return ptx.compute(Float32, "fma.rn.f32 $0, $1, $2, $3;", value, *terms)
