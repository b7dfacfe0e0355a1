"""Folding E8M0 scales into e4m3 elements, so that several blocks can share the largest of their scales.

A block is shifted down by how far its scale is below that one. An MXFP4 block comes through exactly for
14 powers of two. An MXFP8 block already fills e4m3's range, and loses its smallest values.
"""

from collections.abc import Sequence
from typing import Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.formats import E4M3, F16, FP4_HEADROOM
from gemm_amax_kernels.config.weights import FOLD_TABLE_BYTES, Weights

_E2M1_IN_F16X2 = (0x38000000, 0x3E003C00, 0x42004000, 0x46004400)
ENTRY_BYTES = 8
LAST_ENTRY = FOLD_TABLE_BYTES // ENTRY_BYTES - 1  # of the table. It has only zeros, as any later one would.


class FoldingKernel(Protocol):
    @property
    def weights(self) -> Weights: ...
    @property
    def fold_table_offset(self) -> int: ...


def factor(binades: Int32) -> Uint32:
    """2^-binades as two float16, in which it rounds to zero well after every element has."""
    value = ((127 - cutlass.min(binades, 126)) << 23).bitcast(Float32)
    return convert.narrow([value, value], F16)[0]


def scale(code: Uint32) -> Float32:
    """Byte 0 gives zero. Byte 255 has the bits of infinity, and ∞ × 0 + ∞ is the NaN that it stands for."""
    value = (code << 23).bitcast(Float32)
    return ptx.compute(Float32, "fma.rn.f32 $0, $1, 0f00000000, $1;", value)


def scale_pair(codes: Uint32) -> Uint32:
    """The same for a byte in each half of a word, as two bfloat16."""
    return ptx.compute(Uint32, "fma.rn.bf16x2 $0, $1, $2, $1;", codes << 7, Uint32(0))


def larger(halves: Uint32, others: Uint32) -> Uint32:
    """Of each half of the two words."""
    return ptx.compute(Uint32, "max.u16x2 $0, $1, $2;", halves, others)


def _shift(pairs: Sequence[Uint32 | int], by: Uint32) -> Uint32:
    """Two pairs of float16, times a `factor`, as four e4m3."""
    text = """{
        .reg .b32 first, second;
        .reg .b16 low, high;
        mul.rn.f16x2 first, $1, $3;
        mul.rn.f16x2 second, $2, $3;
        cvt.rn.satfinite.e4m3x2.f16x2 low, first;
        cvt.rn.satfinite.e4m3x2.f16x2 high, second;
        mov.b32 $0, {low, high};
    }"""
    return ptx.compute(Uint32, text, *map(Uint32, pairs), by)


def e2m1_table(binades: Int32) -> list[Uint32]:
    """For `convert.look_up_e2m1`. The elements come out `FP4_HEADROOM` powers of two too large."""
    by = factor(binades - FP4_HEADROOM)
    return [_shift(_E2M1_IN_F16X2[:2], by), _shift(_E2M1_IN_F16X2[2:], by)]


def apply(bits: int, words: list[Uint32], folder: list[Uint32]) -> list[Uint32]:
    """Stored elements as folded e4m3. `folder` is an `e2m1_table` for fp4, and one `factor` for fp8."""
    if bits == 4:
        return [four for word in words for four in convert.look_up_e2m1(word, tuple(folder))]
    return [_shift(convert.fp8_to_f16x2(word, E4M3), *folder) for word in words]


def shift_down(bits: int, words: list[Uint32], binades: Int32) -> list[Uint32]:
    """`apply` for a block whose `folder` serves no other."""
    return apply(bits, words, e2m1_table(binades) if bits == 4 else [factor(binades)])


def fill_table(config: FoldingKernel) -> None:
    """In shared memory, entry i is e2m1's eight magnitudes, folded down by i. One warp calls this."""
    if config.weights.bits == 4:
        lane = cute.arch.lane_idx()
        entry = memory.shared_base() + config.fold_table_offset + ENTRY_BYTES * lane
        memory.store("shared", entry, e2m1_table(lane), ENTRY_BYTES)


def read_table(config: FoldingKernel, shared_base: Int32, byte: Int32) -> list[Uint32]:
    return memory.load("shared", shared_base + config.fold_table_offset + byte, ENTRY_BYTES)
