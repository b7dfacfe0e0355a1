"""The number formats, described once for the checks, the reference and the kernels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Number:
    """A floating-point type. `name` is its spelling in PTX."""

    name: str
    bits: int
    largest: float


F32 = Number("f32", 32, (2 - 2**-23) * 2.0**127)
F16 = Number("f16", 16, 65504.0)
BF16 = Number("bf16", 16, (2 - 2**-7) * 2.0**127)
E4M3 = Number("e4m3", 8, 448.0)
E5M2 = Number("e5m2", 8, 57344.0)
E2M1 = Number("e2m1", 4, 6.0)
E8M0 = Number("ue8m0", 8, 2.0**127)

OUTPUTS = (F32, F16, BF16, E4M3, E5M2, E2M1)

# Codes 0 to 7 of e2m1. Bit 3 is the sign.
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Blocking:
    """Elements of `bits` bits, of which every `size` along K share one number of type `scale`."""

    name: str
    bits: int
    scale: Number
    size: int


MXFP8 = Blocking("mxfp8", 8, E8M0, 32)
MXFP4 = Blocking("mxfp4", 4, E8M0, 32)
MXFP4_16 = Blocking("mxfp4_16", 4, E8M0, 16)
NVFP4 = Blocking("nvfp4", 4, E4M3, 16)

BLOCKINGS = (MXFP8, MXFP4, MXFP4_16, NVFP4)

# Scales are stored in atoms of 128 rows × 4 blocks, as bytes [row % 32][row // 32][block].
ATOM_ROWS = 128
ATOM_BLOCKS = 4
ATOM_BYTES = ATOM_ROWS * ATOM_BLOCKS


def ceil_div(count: int, size: int) -> int:
    return (count + (size - 1)) // size
