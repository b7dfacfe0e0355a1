"""SM120's block-scaled warp-level MMA: 16 rows × 8 columns, and 32 bytes of K to an instruction.

Lane t of a quad has word t of every 16 bytes of K, and the sums lie as wgmma's do. A word of scales has
those of four blocks. Of each quad, one lane gives its column's word, and a pair those of its two rows.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Uint32

from gemm_amax_kernels.arch import convert, ptx, target, warp_mma
from gemm_amax_kernels.arch.warp_mma import SUMS
from gemm_amax_kernels.config.formats import BF16, E2M1, E8M0, MXFP4, MXFP4_16, Blocking, Number

K_BYTES = 32


class Fragment(NamedTuple):
    """A lane's part of one operand. A's words are its upper and lower row's, then the same 16 bytes on."""

    number: Number
    words: list[Uint32]
    scales: Uint32
    byte: int  # of `scales`, for the first block
    lane: int = 0  # of the quad, whose `scales` count. A's is even, and the next has the lower row's.


def elements_along_k(blocking: Blocking) -> int:
    return K_BYTES * 8 // blocking.bits


def widen_fp4(word: Uint32) -> list[Uint32]:
    """Beside fp8, e2m1 takes bits 5 to 2 of a byte. These are a word's even elements, and its odd ones."""
    return [word << 2 & 0x3C3C3C3C, word >> 2 & 0x3C3C3C3C]


def add(blocking: Blocking, acc: cute.Tensor, a: Fragment, columns: list[Fragment]) -> None:
    """An MMA for each 8 columns of `acc`. `blocking` is A's."""
    if blocking == MXFP4_16 and not target.has_e8m0_blocks_of_16():
        return _add_in_halves(acc, a, columns)
    k, scale = elements_along_k(blocking), "ue8m0" if blocking.scale == E8M0 else "ue4m3"
    kind = "mxf8f6f4" if blocking.bits == 8 else "mxf4" if blocking == MXFP4 else "mxf4nvf4"
    name = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.block_scale.scale_vec::{k // blocking.size}X"
    registers = ", ".join(ptx.operands(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    for eight, b in enumerate(columns):
        own = range(eight * SUMS, (eight + 1) * SUMS)
        text = (
            f"{name}.f32.{a.number.name}.{b.number.name}.f32.{scale} {registers}, "
            f"$14, {{{a.byte}, {a.lane // 2}}}, $15, {{{b.byte}, {b.lane}}};"
        )
        inputs = (*a.words, *b.words, *(acc[index] for index in own), a.scales, b.scales)
        for index, total in zip(own, ptx.fetch([Float32] * SUMS, text, *inputs), strict=True):
            acc[index] = total


def _add_in_halves(acc: cute.Tensor, a: Fragment, columns: list[Fragment]) -> None:
    """Blocks of 16 as twice the MMAs with blocks of 32, each with zeros for the other's half of A.

    Lanes 0 and 1 of a quad hold the even blocks, and lanes 2 and 3 the odd ones.
    """

    def of_half(each: Fragment, odd: int) -> Fragment:
        return each._replace(scales=convert.permute(each.scales, each.scales, 0x3120), byte=2 * odd)

    for odd in (0, 1):
        is_own = (cute.arch.lane_idx() >> 1 & 1) == odd
        half = a._replace(words=[ptx.select(is_own, word, Uint32(0)) for word in a.words])
        add(MXFP4, acc, of_half(half, odd), [of_half(b, odd) for b in columns])


def emulate(blocking: Blocking, acc: cute.Tensor, a: Fragment, columns: list[Fragment]) -> None:
    """`add` with the bfloat16 MMA, for Hopper. Each element times its scale must fit that type."""
    rows = [_decode(blocking, a._replace(words=a.words[lower::2], lane=a.lane + lower)) for lower in (0, 1)]
    for eight, b in enumerate(columns):
        warp_mma.add(BF16, acc, eight, rows, _decode(blocking, b))
        if eight % 4 == 3:
            ptx.keep_order(ptx.afresh(cute.arch.lane_idx() + 1))


def _decode(blocking: Blocking, row: Fragment) -> list[Uint32]:
    """Both operands' pairs come in one order, which is all that a sum needs."""
    lane, pairs = cute.arch.lane_idx(), []
    scales = cute.arch.shuffle_sync(row.scales, (lane & ~3) + row.lane)
    for later, word in enumerate(row.words):
        block = Uint32(4 * later + (lane & 3)) // (blocking.size * blocking.bits // 32)
        scale = convert.scale_to_bf16x2(scales >> 8 * (row.byte + block) & 0xFF, blocking.scale)
        if row.number == E2M1 and blocking.bits == 8:
            alone = convert.to_bf16x2([word >> 2], E2M1)
            values = [convert.permute(alone[first], alone[first + 1], 0x5410) for first in (0, 2)]
        else:
            values = convert.to_bf16x2([word], row.number)
        pairs += [convert.multiply_bf16x2(each, scale) for each in values]
    return pairs
