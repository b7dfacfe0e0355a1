"""Reading what the router gave. Loads skip L1, which may hold an earlier layer's until a CTA has waited."""

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.formats import WIDE

ABSENT = -1


def expert_of(
    index: Int64, index_bytes: Int32, experts: Int32, choice: Int32, exists: Boolean | None = None
) -> Int32:
    """`ABSENT` for an index outside [0, E)."""
    address, is_long = index + Int64(choice) * Int64(index_bytes), index_bytes == 8
    (low,) = memory.load("global.cg", address, 4, when=exists)
    (high,) = memory.load("global.cg", address + 4, 4, when=is_long if exists is None else exists & is_long)
    is_here = (high == 0) & (low < Uint32(experts))
    return ptx.select(is_here if exists is None else exists & is_here, Int32(low), Int32(ABSENT))


def weight_of(weights: Int64, weight_type: Int32, choice: Int64, is_here: Boolean) -> Float32:
    """0 unless it `is_here`. The type is an index into `WIDE`."""
    weight = Float32(0)
    for index, number in enumerate(WIDE):
        size, is_chosen = number.bits // 8, is_here & (weight_type == index)
        words = memory.load("global.cg", weights + choice * size, size, when=is_chosen)
        weight = ptx.select(is_chosen, convert.widen(words, number)[0], weight)
    return weight
