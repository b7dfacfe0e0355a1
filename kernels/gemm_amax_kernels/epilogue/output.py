"""Storing runs of finished values, each of one token, plain or block-scaled."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import Affine, Target
from gemm_amax_kernels.config.formats import OUTPUTS, Number
from gemm_amax_kernels.config.schedulers import Pitches
from gemm_amax_kernels.formats import scales


class Spot(NamedTuple):
    """Where a lane's values go, if anywhere."""

    token: Int32
    column: Int32
    is_inside: Boolean


def of_expert(terms: Affine, expert: Int32, experts: Int32, pitches: Pitches) -> Affine:
    """The rows past the last group get the last expert's."""
    index = Int64(cutlass.min(expert, experts - 1))
    return terms._replace(
        b_global=terms.b_global + index * pitches.b_global, bias=terms.bias + index * pitches.bias
    )


@cute.jit
def global_scale(target: Target) -> Float32:
    """NVFP4's. Every CTA that has a tile stores the same."""
    whole = Float32(1)
    if target.bound != 0:
        whole = scales.global_scale(memory.load_factor(target.bound))
        memory.store(
            "global", target.global_scale, [whole.bitcast(Uint32)], 4, when=cute.arch.thread_idx()[0] == 0
        )
    return whole


@cute.jit
def store(
    runs: list[list[Float32]], target: Target, spots: list[Spot], native_fp4: Constexpr[bool] = False
) -> None:
    """A run's length is a power of two, and its column a multiple of it."""
    for index in cutlass.range_constexpr(len(OUTPUTS)):
        if target.output == index:
            for each in cutlass.range_constexpr(len(runs)):
                words = convert.narrow(runs[each], OUTPUTS[index], native_fp4)
                _store_as(OUTPUTS[index], words, len(runs[each]), target, spots[each])


def _store_as(number: Number, words: list[Uint32], count: int, target: Target, spot: Spot) -> None:
    size, row = count * number.bits // 8, target.c + Int64(Uint32(spot.token)) * target.strides.line
    start = row + Int64(spot.column >> (count.bit_length() - 1)) * size
    for offset in range(0, size, CHUNK_BYTES):
        chunk = words[offset // 4 :][:4]
        memory.store("global", start + offset, chunk, min(size, CHUNK_BYTES), when=spot.is_inside)
