"""The number formats, described once for the checks, the reference and the kernels."""

import enum
import math
from typing import NamedTuple


class Number(NamedTuple):
    """A floating-point type. `name` is its spelling in PTX."""

    name: str
    bits: int
    whole_largest: int  # torch.compile(dynamic=True) would make a float field symbolic

    @property
    def largest(self) -> float:
        return float(self.whole_largest)

    @property
    def top_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


F32 = Number("f32", 32, 2**128 - 2**104)
F16 = Number("f16", 16, 65504)
BF16 = Number("bf16", 16, 2**128 - 2**120)
E4M3 = Number("e4m3", 8, 448)
E5M2 = Number("e5m2", 8, 57344)
E2M1 = Number("e2m1", 4, 6)
E8M0 = Number("ue8m0", 8, 2**127)

WIDE = (F32, F16, BF16)
OUTPUTS = (*WIDE, E4M3, E5M2, E2M1)

# Codes 0 to 7 of e2m1. Bit 3 is the sign.
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Blocking(NamedTuple):
    """Elements of `bits` bits, of which every `size` along K share one number of type `scale`."""

    name: str
    bits: int
    scale: Number
    size: int

    def scale_bytes(self, k: int) -> int:
        """Of a row. The layouts of scales move bytes, so to them a float32 is four blocks' worth."""
        return ceil_div(k, self.size) * (self.scale.bits // 8)

    @property
    def atom_k(self) -> int:
        """The elements of a row whose scales are in one atom."""
        return self.size * ATOM_BLOCKS * 8 // self.scale.bits


MXFP8 = Blocking("mxfp8", 8, E8M0, 32)
MXFP4 = Blocking("mxfp4", 4, E8M0, 32)
MXFP4_16 = Blocking("mxfp4_16", 4, E8M0, 16)
NVFP4 = Blocking("nvfp4", 4, E4M3, 16)
FP8_BLOCK = Blocking("fp8_block", 8, F32, 128)

BLOCKINGS = (MXFP8, MXFP4, MXFP4_16, NVFP4)  # the operator's, which Blackwell's tensor cores know


class Format(NamedTuple):
    """What `quantize` makes."""

    name: str
    element: Number
    blocking: Blocking
    has_global_scale: bool = False  # a float32 over the blocks' scales, whose own range is short


FORMATS = {
    format.name: format
    for format in (
        Format("mxfp8", E4M3, MXFP8),
        Format("mxfp8_e5m2", E5M2, MXFP8),
        Format("mxfp4", E2M1, MXFP4),
        Format("nvfp4", E2M1, NVFP4, has_global_scale=True),
        Format("fp8_block", E4M3, FP8_BLOCK),
    )
}


class WeightByte(enum.Enum):
    """What a byte of `matmul_fp8`'s weight means. Each is a sign, four bits e and three bits m."""

    E4M3 = "e4m3"
    NO_SUBNORMALS = "deepspeed"  # ±2^(e − 7) · (1 + m/8), from 2^-7 to 480, with no zero and no NaN
    SUBNORMALS = "deepspeed_subnormals"  # the same, but ±m · 2^-9 where e is 0


class Rounding(enum.Enum):
    """The exponent of the E8M0 scale, for a block whose largest magnitude is a."""

    UP = 0  # ⌈log2(a / largest element)⌉, with which nothing saturates
    DOWN = 1  # ⌊log2(a / largest element)⌋
    FLOOR = 2  # ⌊log2 a⌋ − the element's top exponent: the OCP rule

    def offset(self, element: Number) -> int:
        """Add this to the float32 bits of a, and their exponent field is the scale's byte. No division."""
        mantissa = round((element.largest / 2**element.top_exponent - 1) * 2**23)
        carry = {"UP": 2**23 - 1 - mantissa, "DOWN": -mantissa, "FLOOR": 0}[self.name]
        return carry - (element.top_exponent << 23)

    def largest_for_byte_zero(self, element: Number) -> float:
        """One step over largest × 2^-127 the quotient is subnormal, and still rounds to 2^-127."""
        return (
            (element.largest + 2.0 ** (element.top_exponent - 23)) * 2.0**-127 if self == Rounding.UP else 0.0
        )

    def infinity_byte(self, element: Number) -> int:
        """The scale of a block with an infinity. Either way that element dequantizes to one again."""
        return 255 - element.top_exponent if self == Rounding.FLOOR else 254


# NVFP4's scales are kept at least this large, so that the inverse of their product is finite.
SMALLEST_E4M3_SCALE = 2.0**-6
SMALLEST_GLOBAL_SCALE = 2.0**-120
SMALLEST_FLOAT32_SCALE = 2.0**-126  # likewise

# Folded into e4m3, fp4 elements start this many powers of two up: 6 × 2^6 is still below 448.
FP4_HEADROOM = 6

# Quantized rows are padded to a multiple of this many elements, which makes 16 bytes even of fp4.
K_GRANULE = 32

# A float32 scale and a float32 bias, for one column of C.
TERM_BYTES = 8

# Scales are stored in atoms of 128 rows × 4 blocks, as bytes [row % 32][row // 32][block].
# A float32 scale takes the place of all four.
ATOM_ROWS = 128
ATOM_BLOCKS = 4
ATOM_BYTES = ATOM_ROWS * ATOM_BLOCKS


def ceil_div(count: int, size: int) -> int:
    return (count + (size - 1)) // size
