"""From a block's largest magnitude to its scale byte, the factor that its values take, and back."""

import math

import cutlass
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, ptx
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.formats import (
    E2M1,
    E4M3,
    SMALLEST_E4M3_SCALE,
    SMALLEST_FLOAT32_SCALE,
    SMALLEST_GLOBAL_SCALE,
    Number,
)

_MANTISSA_BITS = 23
_LARGEST_BYTE, _NAN_BYTE = 254, 255
_SMALLEST_E8M0 = 0x00400000  # 2^-127, a subnormal float32


def _divide(value: Float32, divisor: Float32 | float) -> Float32:
    """Correctly rounded, as on the CPU."""
    return ptx.compute(Float32, "div.rn.f32 $0, $1, $2;", Float32(value), Float32(divisor))


def power_of_two(largest: Float32, rule: ScaleRule) -> tuple[Uint32, Float32]:
    byte = cutlass.max((largest.bitcast(Int32) + rule.offset) >> _MANTISSA_BITS, 0)
    byte = ptx.select(largest <= rule.largest_for_byte_zero, Int32(0), byte)
    byte = ptx.select(largest == math.inf, rule.infinity_byte, byte)
    inverse = cutlass.max((_LARGEST_BYTE - byte) << _MANTISSA_BITS, _SMALLEST_E8M0).bitcast(Float32)
    is_number = largest == largest
    return Uint32(ptx.select(is_number, byte, Int32(_NAN_BYTE))), ptx.select(is_number, inverse, largest)


def global_scale(amax: Float32) -> Float32:
    return convert.at_least(_divide(amax, E4M3.largest * E2M1.largest), SMALLEST_GLOBAL_SCALE)


def two_level(largest: Float32, whole: Float32) -> tuple[Uint32, Float32]:
    """NVFP4's block scale, under the global scale `whole`."""
    wanted = convert.at_least(_divide(_divide(largest, E2M1.largest), whole), SMALLEST_E4M3_SCALE)
    (pair,) = convert.narrow([wanted, wanted], E4M3)
    return pair & 0xFF, _divide(_divide(Float32(1), whole), convert.widen([pair], E4M3)[0])


def float32(largest: Float32) -> tuple[Uint32, Float32]:
    """The bits of a scale that puts `largest` at e4m3's largest."""
    scale = convert.at_least(_divide(largest, E4M3.largest), SMALLEST_FLOAT32_SCALE)
    return scale.bitcast(Uint32), _divide(Float32(1), scale)


def apply(pairs: list[Uint32], byte: Uint32, number: Number) -> list[Uint32]:
    """A block's elements as bfloat16 pairs, times its scale.

    That is exact in their 8 significant bits: an element has at most 4 and a scale 1, or NVFP4's 2 and 4.
    """
    scale = convert.scale_to_bf16x2(byte, number)
    return [convert.multiply_bf16x2(pair, scale) for pair in pairs]
