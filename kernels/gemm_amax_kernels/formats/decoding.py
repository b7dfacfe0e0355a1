"""Multiplying pairs of a weight's elements by their block's scale, into bfloat16, in few instructions."""

import functools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Uint32

from gemm_amax_kernels.arch import convert, ptx
from gemm_amax_kernels.config.formats import E2M1, E4M3, E8M0
from gemm_amax_kernels.config.weights import ScaledWeights

Blocks = list[list[Uint32]]  # some pairs of each
_TINY_EXPONENT, _TINY_BITS = 126, 0x81C081C0
_BOTH_HALVES = 0x00010001
_SCALE_OF_TWO = 128  # as E8M0
_ONE, _ONE_HALF, _SMALLEST_POWER = (bits * _BOTH_HALVES for bits in (0x3F80, 0x3F00, 0x0040))  # as bfloat16


class Code(NamedTuple):
    """A scale: one byte of a word that was loaded with `held` of them. Two or fewer, if they are E8M0."""

    word: Uint32
    byte: int
    held: int

    def alone(self) -> Uint32:
        return self.word if self.held == 1 else (self.word >> 8 * self.byte) & 0xFF


def tiny_pair(byte: Uint32) -> Uint32:
    """Two e2m1 elements, as bfloat16 that are 2^126 times too small.

    0xBA times 0x1001 is 0xBA0BA, which has one in each half. Another multiplication copies each to two
    places, and the mask keeps the sign of one copy and the rest of the other. So 0xB, which is −1.5, times
    0x1040 is 0xB2C0, and the mask leaves 0x80C0, which is −1.5 × 2^-126.
    """
    return (((byte * 0x1001) & 0x000F000F) * 0x1040) & Uint32(_TINY_BITS)


def tiny_pairs(word: Uint32) -> list[Uint32]:
    """The same for elements i and i + 4 of eight.

    Each half's upper byte has two signs. A selection puts the rest of both elements six bits lower, where
    they meet neither. Then one element is in its place, and the other four bits below it.
    """
    pairs = []
    for signs, rests in ((word << 8, word << 2), (word, word >> 6)):
        two = ptx.compute(Uint32, "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;", signs, rests)
        pairs += [(two << 4) & Uint32(_TINY_BITS), two & Uint32(_TINY_BITS)]
    return pairs


def scale(weights: ScaledWeights, blocks: Blocks, codes: list[Code]) -> Blocks:
    """fp4 elements come as tiny pairs, and fp8 ones at their true size. The results lack `weights.gain`."""
    if weights.element == E2M1 and weights.blocking.scale == E8M0:
        return _scale_tiny_pairs(blocks, [code.alone() for code in codes])
    decode = (
        _two_powers if weights.blocking.scale == E8M0 else functools.partial(_two_fractions, weights.gain)
    )
    return _times(blocks, [each for two in map(decode, codes[::2], codes[1::2]) for each in _apart(two)])


def _two_powers(first: Code, second: Code) -> Uint32:
    """An E8M0 byte is bfloat16's exponent field. But 0 is 2^-127, and 255 is NaN, as ∞ × 0 + ∞ is."""
    exponents = convert.permute(first.word, second.word, first.byte | 4 + second.byte << 8 | 0x3030)
    bits = ptx.compute(Uint32, "max.u16x2 $0, $1, $2;", exponents << 7, Uint32(_SMALLEST_POWER))
    return ptx.compute(Uint32, "fma.rn.bf16x2 $0, $1, $2, $1;", bits, Uint32(0))


def _two_fractions(gain: int, first: Code, second: Code) -> Uint32:
    """E4M3 scales, times what makes up for tiny pairs."""
    if first.word is second.word:
        both = first.word >> 8 * first.byte
    else:
        both = convert.permute(first.word, second.word, first.byte | 4 + second.byte << 4)
    factor = (127 + _TINY_EXPONENT - gain << 7) * _BOTH_HALVES
    return convert.multiply_bf16x2(convert.to_bf16x2([both], E4M3)[0], factor)


def _apart(two: Uint32) -> list[Uint32]:
    """Each half in both halves of a word. That is free, since a multiplication can do it as it reads."""
    text = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; mov.b32 $0, {{{0}, {0}}}; }}"
    return [ptx.compute(Uint32, text.format(half), two) for half in ("low", "high")]


def _times(blocks: Blocks, factors: list[Uint32]) -> Blocks:
    return [
        [convert.multiply_bf16x2(pair, factor) for pair in block]
        for block, factor in zip(blocks, factors, strict=True)
    ]


@cute.jit
def _scale_tiny_pairs(blocks: Blocks, codes: list[Uint32]) -> Blocks:
    """A scale up to 2 times 2^126 is still a bfloat16. Larger ones, rare in weights, take two factors."""
    capped = [cutlass.min(code, _SCALE_OF_TWO) for code in codes]
    blocks = _times(blocks, [((code + _TINY_EXPONENT) << 7) * _BOTH_HALVES for code in capped])
    if cute.arch.vote_any_sync(cutlass.max(*codes) > _SCALE_OF_TWO):
        blocks = _times(blocks, _excess(codes))
    return blocks


def _excess(codes: list[Uint32]) -> list[Uint32]:
    halved = [convert.multiply_bf16x2(convert.scale_to_bf16x2(code, E8M0), _ONE_HALF) for code in codes]
    return [
        ptx.select(code > _SCALE_OF_TWO, half, Uint32(_ONE)) for code, half in zip(codes, halved, strict=True)
    ]
