"""Multiplying pairs of a weight's elements by their block's scale, into bfloat16, in few instructions."""

import functools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Uint32

from gemm_amax_kernels.arch import convert, ptx, target
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, E8M0, F16, Number
from gemm_amax_kernels.config.weights import ScaledWeights

Blocks = list[list[Uint32]]  # some pairs of each
BOTH_HALVES = 0x00010001
_SCALE_OF_TWO = 128  # as E8M0
_ONE, _ONE_HALF, _SMALLEST_POWER = (bits * BOTH_HALVES for bits in (0x3F80, 0x3F00, 0x0040))  # as bfloat16


class Code(NamedTuple):
    """A scale: one byte of a word that was loaded with `held` of them. Two or fewer, if they are E8M0."""

    word: Uint32
    byte: int
    held: int

    def alone(self) -> Uint32:
        return self.word if self.held == 1 else (self.word >> 8 * self.byte) & 0xFF


class Tiny(NamedTuple):
    """e2m1's bits in a 16-bit type: its sign, and its magnitude from the last bit of the exponent but one."""

    exponent: int  # The value is so many powers of two too small.
    shift: int  # of the magnitude

    @property
    def mask(self) -> Uint32:
        return Uint32((0x8000 | 7 << self.shift) * BOTH_HALVES)


TINY = {BF16: Tiny(126, 6), F16: Tiny(14, 9)}


def _merge(signs: Uint32, rests: Uint32, places: int) -> Uint32:
    return ptx.compute(Uint32, f"lop3.b32 $0, $1, $2, {places:#x}, 0xE4;", signs, rests)


def tiny_pair(byte: Uint32, number: Number) -> Uint32:
    """Two e2m1 elements.

    0xBA times 0x1001 is 0xBA0BA, which has one in each half. Another multiplication copies each to two
    places, and the mask keeps the sign of one copy and the rest of the other. So 0xB, which is −1.5, times
    0x1040 is 0xB2C0, and the mask leaves 0x80C0, which is −1.5 × 2^-126 as a bfloat16. In float16 the two
    copies would overlap, so they are made apart.
    """
    if number == BF16:
        return (((byte * 0x1001) & 0x000F000F) * 0x1040) & TINY[BF16].mask
    return _merge(byte * (0x1001 << 12), byte * (0x1001 << TINY[F16].shift), 0x80008000) & TINY[F16].mask


def tiny_pairs(word: Uint32, number: Number) -> list[Uint32]:
    """The same for elements i and i + 4 of eight.

    A selection takes the signs of two elements of each half, and their other bits from a shifted copy, where
    they meet neither sign. Then one element is in its place, and the other 4 or 8 bits below it.
    """
    if number == BF16:
        low, high = _merge(word << 8, word << 2, 0x88008800), _merge(word, word >> 6, 0x88008800)
        pairs = (low << 4, low, high << 4, high)
    else:
        even, odd = _merge(word << 4, word << 1, 0x80808080), _merge(word, word >> 3, 0x80808080)
        pairs = (even << 8, odd << 8, even, odd)
    return [pair & TINY[number].mask for pair in pairs]


def fp8_pairs(word: Uint32, element: Number, number: Number) -> list[Uint32]:
    return convert.fp8_to_f16x2(word, element) if number == F16 else convert.to_bf16x2([word], element)


def scale(weights: ScaledWeights, blocks: Blocks, codes: list[Code], are_small: bool = False) -> Blocks:
    """fp4 elements come as tiny pairs, and fp8 ones at their true size. The results lack `weights.gain`."""
    if weights.has_a_branch(BF16):
        return (_scale_small if are_small else _scale_tiny_pairs)(blocks, [code.alone() for code in codes])
    decode = (
        _two_powers
        if weights.blocking.scale == E8M0
        else functools.partial(_two_fractions, TINY[BF16].exponent - weights.gain)
    )
    return times(blocks, [each for two in map(decode, codes[::2], codes[1::2]) for each in apart(two)])


def has_converter(weights: ScaledWeights, operand: Number) -> bool:
    return weights.element == E2M1 and operand == BF16 and target.has_fp4_converter()


def converted(weights: ScaledWeights, words: list[list[Uint32]], codes: list[Code]) -> Blocks:
    """`tiny_pairs` and `scale` in one, by Blackwell's converter, which can also apply an E8M0 scale."""
    paired = [list(map(_four_apart, block)) for block in words]
    if weights.blocking.scale == E8M0:
        twice = [convert.permute(code.word, code.word, 0x11 * code.byte) for code in codes]
        return [_convert(block, scales) for block, scales in zip(paired, twice, strict=True)]
    twos = map(functools.partial(_two_fractions, -weights.gain), codes[::2], codes[1::2])
    return times(list(map(_convert, paired)), [each for two in twos for each in apart(two)])


def _four_apart(word: Uint32) -> Uint32:
    """The converter pairs neighbours, and the tokens' order does not. So 0x76543210 becomes 0x73516240."""
    return _merge(word << 12, _merge(word >> 12, word, 0x0000F0F0), 0x0F0F0000)


def _convert(words: list[Uint32], scales: Uint32 | None = None) -> list[Uint32]:
    of_words = [convert.e2m1_to_bf16x2(word, scales) for word in words]
    return [pairs[byte] for pairs in of_words for byte in (0, 2, 1, 3)]


def _two_powers(first: Code, second: Code) -> Uint32:
    """An E8M0 byte is bfloat16's exponent field. But 0 is 2^-127, and 255 is NaN, as ∞ × 0 + ∞ is."""
    exponents = convert.permute(first.word, second.word, first.byte | 4 + second.byte << 8 | 0x3030)
    bits = ptx.compute(Uint32, "max.u16x2 $0, $1, $2;", exponents << 7, Uint32(_SMALLEST_POWER))
    return ptx.compute(Uint32, "fma.rn.bf16x2 $0, $1, $2, $1;", bits, Uint32(0))


def two_bytes(first: Code, second: Code) -> Uint32:
    if first.word is second.word:
        return first.word >> 8 * first.byte
    return convert.permute(first.word, second.word, first.byte | 4 + second.byte << 4)


def _two_fractions(lift: int, first: Code, second: Code) -> Uint32:
    """E4M3 scales, times 2^lift."""
    factor = (127 + lift << 7) * BOTH_HALVES
    return convert.multiply_bf16x2(convert.to_bf16x2([two_bytes(first, second)], E4M3)[0], factor)


def apart(two: Uint32) -> list[Uint32]:
    """Each half in both halves of a word. That is free, since a multiplication can do it as it reads."""
    text = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; mov.b32 $0, {{{0}, {0}}}; }}"
    return [ptx.compute(Uint32, text.format(half), two) for half in ("low", "high")]


def times(blocks: Blocks, factors: list[Uint32], number: Number = BF16) -> Blocks:
    return [
        [convert.multiply_pairs(pair, factor, number) for pair in block]
        for block, factor in zip(blocks, factors, strict=True)
    ]


def as_rows(blocks: Blocks) -> list[list[Uint32]]:
    """From the upper row's blocks, and then the lower row's."""
    pairs = [pair for block in blocks for pair in block]
    return [pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]]


def has_small_scales(words: list[Uint32], held: int) -> Boolean:
    """Whether no lane of the warp has a larger one than 2, which times 2^126 is still a bfloat16."""
    codes = [Code(word, byte, held).alone() for word in words for byte in range(held)]
    return cute.arch.vote_all_sync(cutlass.max(*codes) <= _SCALE_OF_TWO)


def _scale_small(blocks: Blocks, codes: list[Uint32]) -> Blocks:
    return times(blocks, [((code + TINY[BF16].exponent) << 7) * BOTH_HALVES for code in codes])


@cute.jit
def _scale_tiny_pairs(blocks: Blocks, codes: list[Uint32]) -> Blocks:
    """Larger scales, rare in weights, take two factors."""
    blocks = _scale_small(blocks, [cutlass.min(code, _SCALE_OF_TWO) for code in codes])
    if not has_small_scales(codes, 1):
        blocks = times(blocks, _excess(codes))
    return blocks


def _excess(codes: list[Uint32]) -> list[Uint32]:
    halved = [convert.multiply_bf16x2(convert.scale_to_bf16x2(code, E8M0), _ONE_HALF) for code in codes]
    return [
        ptx.select(code > _SCALE_OF_TWO, half, Uint32(_ONE)) for code, half in zip(codes, halved, strict=True)
    ]
