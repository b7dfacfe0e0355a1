"""Conversions between float32, bfloat16 pairs and the narrow formats. The first value takes the low bits."""

import cutlass
from cutlass import Float32, Uint32

from gemm_amax_kernels.common import ptx
from gemm_amax_kernels.common.formats import E2M1, E4M3, E8M0, F32, Number

_F32_MANTISSA = 23
_F32_ONE = 0x3F800000


def permute(low: Uint32, high: Uint32, selector: Uint32 | int) -> Uint32:
    """Four of the eight bytes of (low, high), named by the four low nibbles of `selector`."""
    return ptx.compute(Uint32, "prmt.b32 $0, $1, $2, $3;", Uint32(low), Uint32(high), Uint32(selector))


def transpose_bytes(words: list[Uint32]) -> list[Uint32]:
    """A 4 × 4 matrix of bytes, one word to a row."""
    columns = []
    for interleave in (0x5140, 0x7362):
        upper, lower = permute(words[0], words[1], interleave), permute(words[2], words[3], interleave)
        columns += [permute(upper, lower, 0x5410), permute(upper, lower, 0x7632)]
    return columns


def _e2m1_code(value: Float32) -> Uint32:
    """What Blackwell's `cvt.rn.satfinite.e2m1x2` gives, for GPUs that lack it."""
    magnitude = ptx.compute(Float32, "abs.f32 $0, $1;", value)
    magnitude = ptx.compute(Float32, "min.f32 $0, $1, $2;", magnitude, Float32(E2M1.largest))
    binade = (cutlass.max(magnitude.bitcast(Uint32), Uint32(_F32_ONE)) - _F32_ONE) >> _F32_MANTISSA
    # Adding a number whose last bit is worth one e2m1 step makes the adder round, ties to even.
    rounder = (_F32_ONE + ((binade + (_F32_MANTISSA - 1)) << _F32_MANTISSA)).bitcast(Float32)
    steps = (magnitude + rounder).bitcast(Uint32) & 7
    return (steps + 2 * binade) | ((value.bitcast(Uint32) >> 28) & 8)


def _narrow_pair(first: Float32, second: Float32, number: Number, native_fp4: bool) -> Uint32:
    if number.bits == 16:
        return ptx.compute(Uint32, f"cvt.rn.{number.name}x2.f32 $0, $2, $1;", first, second)
    if number == E2M1 and not native_fp4:
        return _e2m1_code(first) | (_e2m1_code(second) << 4)
    width = 2 * number.bits
    convert = f"cvt.rn.satfinite.{number.name}x2.f32 pair, $2, $1;"
    return ptx.compute(
        Uint32, f"{{ .reg .b{width} pair; {convert} cvt.u32.u{width} $0, pair; }}", first, second
    )


def narrow(values: list[Float32], number: Number, native_fp4: bool = False) -> list[Uint32]:
    """Round an even count of values to nearest even and pack them into words. fp8 and fp4 saturate."""
    if number == F32:
        return [value.bitcast(Uint32) for value in values]
    words: list[Uint32] = []
    for index in range(0, len(values), 2):
        pair = _narrow_pair(values[index], values[index + 1], number, native_fp4)
        shift = index * number.bits % 32
        words.append(words.pop() | (pair << shift) if shift else pair)
    return words


def multiply_bf16x2(left: Uint32, right: Uint32) -> Uint32:
    return ptx.compute(Uint32, "mul.rn.bf16x2 $0, $1, $2;", left, right)


def _fp8_pair_to_bf16x2(pair: Uint32, number: Number) -> Uint32:
    """Exact, with infinities and NaN. The hardware's only way out of fp8 is through float16."""
    return ptx.compute(
        Uint32,
        f"""{{
        .reg .b16 codes, low, high;
        .reg .b32 halves, first, second;
        cvt.u16.u32 codes, $1;
        cvt.rn.f16x2.{number.name}x2 halves, codes;
        mov.b32 {{low, high}}, halves;
        cvt.f32.f16 first, low;
        cvt.f32.f16 second, high;
        prmt.b32 $0, first, second, 0x7632;
        }}""",
        pair,
    )


def fp8_to_bf16x2(word: Uint32, number: Number) -> list[Uint32]:
    """Four elements as two pairs."""
    return [_fp8_pair_to_bf16x2(word, number), _fp8_pair_to_bf16x2(word >> 16, number)]


def e2m1_to_bf16x2(word: Uint32) -> list[Uint32]:
    """Eight elements as four pairs. `permute` serves as a table of eight bytes, indexed by nibble."""
    high_table, low_table = (0x3F3F3F00, 0x40404040), (0xC0800000, 0xC0804000)
    pairs = []
    for codes in (word, word >> 16):
        magnitudes = codes & 0x7777
        signs = permute(codes << 4, codes, 0x5140) & 0x80808080
        high = permute(*high_table, magnitudes) | signs
        low = permute(*low_table, magnitudes)
        pairs += [permute(low, high, 0x5140), permute(low, high, 0x7362)]
    return pairs


def scale_to_bf16x2(code: Uint32, number: Number) -> Uint32:
    """One scale, in both halves of a word."""
    if number != E8M0:
        return _fp8_pair_to_bf16x2(code * 0x0101, E4M3)
    # The byte is bfloat16's exponent field. At both ends the top mantissa bit is set too: it turns
    # zero into 2^-127, and infinity into NaN.
    at_an_end = ((code + 1) & 0xFE) == 0
    return ((code << 7) | (Uint32(at_an_end) << 6)) * 0x00010001
