"""Floating-point formats, between their bits and float64."""

import functools
from typing import NamedTuple

import numpy as np


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    largest: int  # the code of the largest finite number
    has_infinity: bool

    @property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def bits(self) -> int:
        return self.sign.bit_length()

    @property
    def min_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))


FORMATS = {
    "f32": Format(8, 23, 0x7F7FFFFF, True),
    "f16": Format(5, 10, 0x7BFF, True),
    "bf16": Format(8, 7, 0x7F7F, True),
    "e5m2": Format(5, 2, 0x7B, True),
    "e4m3": Format(4, 3, 0x7E, False),
    "e2m1": Format(2, 1, 0x7, False),
}


@functools.cache
def _values(name: str) -> np.ndarray:
    if name == "ue8m0":
        return np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
    if name == "ue4m3":
        # The ISA gives no meaning to a set top bit. NaN spoils every result that depends on one.
        return np.append(_values("e4m3")[:128], np.full(128, np.nan))
    format = FORMATS[name]
    exponent, mantissa = np.divmod(np.arange(format.sign), 1 << format.mantissa_bits)
    significand = (exponent > 0) + mantissa / (1 << format.mantissa_bits)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - 1 + format.min_exponent)
    magnitudes[format.largest + 1 :] = np.nan
    if format.has_infinity:
        magnitudes[format.largest + 1] = np.inf
    return np.append(magnitudes, -magnitudes)


def decode(codes: np.ndarray, name: str) -> np.ndarray:
    return codes.view(np.float32).astype(np.float64) if name == "f32" else _values(name).take(codes)


def encode(values: np.ndarray, name: str, saturate: bool = False) -> np.ndarray:
    """Round to nearest even. NaN becomes all ones without the sign, which in e2m1 is the largest number."""
    format = FORMATS[name]
    if name == "f32":
        codes = values.astype(np.float32).view(np.uint32)
    else:
        magnitudes = np.fmin(np.abs(values), 2.0**200)
        exponent = np.frexp(np.maximum(magnitudes, 2.0**format.min_exponent))[1] - 1
        steps = np.rint(np.ldexp(magnitudes, format.mantissa_bits - exponent)).astype(np.int64)
        codes = ((exponent - format.min_exponent) << format.mantissa_bits) + steps
        codes = np.minimum(codes, format.largest + (not saturate)) + format.sign * np.signbit(values)
        codes = codes.astype(np.uint16 if format.bits == 16 else np.uint8)
    codes[np.isnan(values)] = format.sign - 1
    return codes


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """For float32 or narrower. The sum is rounded to odd, so that rounding it again is as good as once."""
    product = a * b
    total = product + c
    share = total - product
    error = (product - (total - share)) + (c - share)
    nudge = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def maximum(a: np.ndarray, b: np.ndarray, keep_nan: bool) -> np.ndarray:
    """PTX puts +0 above -0."""
    larger = np.maximum(a, b) if keep_nan else np.fmax(a, b)
    return np.where((a == 0) & (b == 0), a + b, larger)
