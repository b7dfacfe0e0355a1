"""(K, N) fp8 weights with a float32 scale for each group of consecutive bytes, as both routes read them."""

from cutlass import Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import convert
from gemm_amax_kernels.common.formats import BF16, E4M3

GRANULE = 16  # N and the group size are multiples of this
_EXPONENT_GAP = (127 - 7) << 7  # between the biases of bfloat16 and of DeepSpeed's byte


def scale_address(scales: Int64, k: Int32, n: Int32, columns: Int32, group: Int32) -> Int64:
    """Where an element's scale is. Counting granules keeps the division in 32 bits."""
    granule = Uint32(k) * (Uint32(columns) // GRANULE) + Uint32(n) // GRANULE
    return scales + 4 * Int64(granule // (Uint32(group) // GRANULE))


def widen(word: Uint32, is_e4m3fn: bool) -> list[Float32]:
    """Each of DeepSpeed's bytes is ±2^(e − 7) · (1 + m/8): there is no zero, no subnormal and no NaN."""
    if is_e4m3fn:
        return convert.widen([word], E4M3)
    even, odd = (
        (((spread >> 4) & 0x07F007F0) + _EXPONENT_GAP * 0x00010001) | (spread & Uint32(0x80008000))
        for spread in (word << 8, word)
    )
    first, third, second, fourth = convert.widen([even, odd], BF16)
    return [first, second, third, fourth]
