"""(K, N) fp8 weights with a float32 scale for each group of consecutive bytes, as both routes read them."""

from cutlass import Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert
from gemm_amax_kernels.config.formats import BF16, E4M3, F16, WeightByte

GRANULE = 16  # N and the group size are multiples of this
_EXPONENT_GAP = (127 - 7) << 7  # between the biases of bfloat16 and of DeepSpeed's byte
_FLOAT16_GAIN = 2.0 ** (15 - 7)  # the same for float16, whose subnormals are then the byte's
_SIGNS = 0x80008000


def scale_address(scales: Int64, k: Int32, n: Int32, columns: Int32, group: Int32) -> Int64:
    """Where an element's scale is. Counting granules keeps the division in 32 bits."""
    granule = Uint32(k) * (Uint32(columns) // GRANULE) + Uint32(n) // GRANULE
    return scales + 4 * Int64(granule // (Uint32(group) // GRANULE))


def widen(word: Uint32, byte: WeightByte) -> list[Float32]:
    """DeepSpeed's bytes have no NaN, so they are moved into the fields of a wider type, two at a time."""
    if byte == WeightByte.E4M3:
        return convert.widen([word], E4M3)
    spreads = (word << 8, word)  # with bytes 0 and 2, or 1 and 3, at the top of their halves
    if byte == WeightByte.SUBNORMALS:
        pairs = [((spread >> 1) & 0x3F803F80) | (spread & Uint32(_SIGNS)) for spread in spreads]
        values = [convert.multiply(value, Float32(_FLOAT16_GAIN)) for value in convert.widen(pairs, F16)]
    else:
        magnitudes = [((spread >> 4) & 0x07F007F0) + _EXPONENT_GAP * 0x00010001 for spread in spreads]
        values = convert.widen(
            [each | (spread & Uint32(_SIGNS)) for each, spread in zip(magnitudes, spreads, strict=True)], BF16
        )
    first, third, second, fourth = values
    return [first, second, third, fourth]
