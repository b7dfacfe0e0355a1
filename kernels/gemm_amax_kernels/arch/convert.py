"""Conversions between float32, bfloat16 pairs and the narrow formats. The first value takes the low bits."""

import cutlass
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import ptx, target
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, Number

_ROUNDER = 2.0**23  # added to a small number, it leaves that number rounded to an integer in the low bits
_ROUNDER_BITS = 0x4B000000
# The two bytes of e2m1's eight magnitudes in bfloat16.
_E2M1_LOW_BYTES, _E2M1_HIGH_BYTES = (0xC0800000, 0xC0804000), (0x3F3F3F00, 0x40404040)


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


def multiply(left: Float32, right: Float32) -> Float32:
    """With the rounding spelled out, the compiler may not fuse this with an addition."""
    return ptx.compute(Float32, "mul.rn.f32 $0, $1, $2;", left, right)


def at_least(value: Float32, floor: Float32 | float) -> Float32:
    """A NaN stays."""
    return ptx.compute(Float32, "max.NaN.f32 $0, $1, $2;", value, Float32(floor))


def _pack_e2m1(values: list[Float32]) -> Uint32:
    """Up to eight values as Blackwell's `cvt.rn.satfinite.e2m1x2` gives them, for GPUs that lack it.

    As a function of the magnitude a, the code is min(2a, a + 2, a/2 + 4, 7), rounded to nearest even.
    """
    codes, signs = Uint32(0), Uint32(0)
    for value in reversed(values):
        magnitude = ptx.compute(Float32, "abs.f32 $0, $1;", value)
        code = Float32(_ROUNDER + 7).bitcast(Uint32)
        for slope, intercept in ((2.0, 0), (1.0, 2), (0.5, 4)):
            terms = (magnitude, Float32(slope), Float32(_ROUNDER + intercept))
            code = cutlass.min(code, ptx.compute(Uint32, "fma.rn.f32 $0, $1, $2, $3;", *terms))
        codes = codes * 16 + code
        # A funnel shift takes in the value's top nibble, which has the sign where e2m1 does.
        signs = ptx.compute(Uint32, "shf.l.wrap.b32 $0, $1, $2, 4;", value.bitcast(Uint32), signs)
    rounders = sum(_ROUNDER_BITS << 4 * index for index in range(len(values))) % 2**32
    return (codes - Uint32(rounders)) | (signs & Uint32(0x88888888))


def _narrow_pair(first: Float32, second: Float32, number: Number) -> Uint32:
    if number.bits == 16:
        return ptx.compute(Uint32, f"cvt.rn.{number.name}x2.f32 $0, $2, $1;", first, second)
    width = 2 * number.bits
    convert = f"cvt.rn.satfinite.{number.name}x2.f32 pair, $2, $1;"
    text = f"{{ .reg .b{width} pair; {convert} cvt.u32.u{width} $0, pair; }}"
    return ptx.compute(Uint32, text, first, second)


def narrow(values: list[Float32], number: Number, native_fp4: bool = False) -> list[Uint32]:
    """Round an even count of values to nearest even and pack them into words. fp8 and fp4 saturate."""
    if number == F32:
        return [value.bitcast(Uint32) for value in values]
    if number == E2M1 and not native_fp4:
        return [_pack_e2m1(values[start : start + 8]) for start in range(0, len(values), 8)]
    words: list[Uint32] = []
    for index in range(0, len(values), 2):
        pair = _narrow_pair(values[index], values[index + 1], number)
        shift = index * number.bits % 32
        words.append(words.pop() | (pair << shift) if shift else pair)
    return words


def widen(words: list[Uint32], number: Number) -> list[Float32]:
    """Every value in `words`, exactly, with infinities and NaN."""
    if number == F32:
        return [word.bitcast(Float32) for word in words]
    if number == BF16:
        return widen([half for word in words for half in (word << 16, word & Uint32(0xFFFF0000))], F32)
    if number == F16:
        text = "{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.f16 $0, {}; }}"
        return [ptx.compute(Float32, text.format(half), word) for word in words for half in ("low", "high")]
    if number == E2M1:
        return widen(to_bf16x2(words, E2M1), BF16)
    return widen([pair for word in words for pair in fp8_to_f16x2(word, number)], F16)


def fp8_to_f16x2(word: Uint32, number: Number) -> list[Uint32]:
    """The hardware's only way out of fp8."""
    text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.rn.f16x2.{number.name}x2 $0, "
    return [ptx.compute(Uint32, f"{text}{half}; }}", word) for half in ("low", "high")]


def look_up_e2m1(word: Uint32, table: tuple, signed: bool = True) -> list[Uint32]:
    """A byte for each of eight elements, from a table of eight that `permute` indexes by magnitude."""
    magnitudes, words = word & 0x77777777, []
    for codes, interleave in ((magnitudes, 0x5140), (magnitudes >> 16, 0x7362)):
        signs = permute(word << 4, word, interleave) & Uint32(0x80808080)
        words.append(permute(table[0], table[1], codes) | (signs if signed else 0))
    return words


def e2m1_to_bf16x2(word: Uint32, scales: Uint32 | None = None) -> list[Uint32]:
    """With `target.has_fp4_converter`. The two low bytes of any E8M0 `scales` multiply each pair's halves."""
    parts = ".reg .b8 pair0, pair1, pair2, pair3; mov.b32 {pair0, pair1, pair2, pair3}, $1;"
    text, inputs = "cvt.rn.bf16x2.e2m1x2 $0, pair{};", [word]
    if scales is not None:
        parts += " .reg .b16 low, high; mov.b32 {low, high}, $2;"
        text, inputs = "cvt.rn.scaled::n2::ue8m0.bf16x2.e2m1x2 $0, pair{}, low;", [word, scales]
    return [ptx.compute(Uint32, f"{{ {parts} {text.format(byte)} }}", *inputs) for byte in range(4)]


def to_bf16x2(words: list[Uint32], element: Number) -> list[Uint32]:
    """fp8 or fp4 elements as pairs of bfloat16, which holds them all."""
    if element != E2M1:
        bits = [value.bitcast(Uint32) for value in widen(words, element)]
        return [permute(bits[index], bits[index + 1], 0x7632) for index in range(0, len(bits), 2)]
    if target.has_fp4_converter():
        return [pair for word in words for pair in e2m1_to_bf16x2(word)]
    pairs = []
    for word in words:
        lows, highs = look_up_e2m1(word, _E2M1_LOW_BYTES, signed=False), look_up_e2m1(word, _E2M1_HIGH_BYTES)
        for low, high in zip(lows, highs, strict=True):
            pairs += [permute(low, high, 0x5140), permute(low, high, 0x7362)]
    return pairs


def stored_to_bf16x2(words: list[Uint32], bits: int, is_e5m2: Int32) -> list[Uint32]:
    """The same for a kernel that learns the flavour of fp8 at run time."""
    if bits == 4:
        return to_bf16x2(words, E2M1)
    both = zip(to_bf16x2(words, E5M2), to_bf16x2(words, E4M3), strict=True)
    return [ptx.select(is_e5m2 != 0, *options) for options in both]


def multiply_pairs(left: Uint32, right: Uint32 | int, number: Number) -> Uint32:
    return ptx.compute(Uint32, f"mul.rn.{number.name}x2 $0, $1, $2;", left, Uint32(right))


def multiply_bf16x2(left: Uint32, right: Uint32) -> Uint32:
    return multiply_pairs(left, right, BF16)


def scale_to_bf16x2(code: Uint32, number: Number) -> Uint32:
    """One scale, in both halves of a word."""
    if number != E8M0:
        bits = widen([code], E4M3)[0].bitcast(Uint32)
        return permute(bits, bits, 0x3232)
    # The byte is bfloat16's exponent field. At both ends the top mantissa bit is set too: it turns
    # zero into 2^-127, and infinity into NaN.
    at_an_end = ((code + 1) & 0xFE) == 0
    return ((code << 7) | (Uint32(at_an_end) << 6)) * 0x00010001
