"""(K, N) fp8 weights with a float32 scale for each group of consecutive bytes, to wgmma's register operand.

A transposing `ldmatrix` takes the bytes of two neighbouring n for one 16-bit value, and hands a lane two k
of each. Those n serve as its upper and lower row. Groups are multiples of 16, so a warp's 16 n share one
scale at each k.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import convert, memory, tma
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import BF16, E4M3
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.streaming.config import STEP_K, Work
from gemm_amax_kernels.sm90.streaming.layout import Place, Stage

WARP_WEIGHTS = 16
_EXPONENT_GAP = (127 - 7) << 7  # between the biases of bfloat16 and of the byte


def describe(
    kind: Any, elements: Int64, scales: Int64, sizes: Sizes, work: Work
) -> tuple[TensorMap, TensorMap]:
    """The scales need no map."""
    weights = tma.describe(elements, (sizes.n, sizes.k, sizes.l), work.weight_strides, STEP_K)
    return weights, weights


def boxes(kind: Any, place: Place, step: Int32) -> list[tuple]:
    return [(place.weight_row, step * STEP_K, place.batch)]


def thread_rows(warp: Int32) -> tuple[Int32, Int32]:
    row = WARP_WEIGHTS * warp + 2 * wgmma.first_of_thread()[0]
    return row, row + 1


def fetch_ahead(
    scales: Int64, sizes: Sizes, work: Work, place: Place, step: Int32, warp: Int32
) -> list[Uint32]:
    """Lane i gets the warp's scales at k = i, i + 32, … of the step. Outside the weight they are zero."""
    n = place.weight_row + warp * WARP_WEIGHTS
    words = []
    for start in range(0, STEP_K, 32):
        k = step * STEP_K + start + cute.arch.lane_idx()
        # Counting in sixteens keeps this within 32 bits.
        group = (Uint32(k) * Uint32(sizes.n >> 4) + Uint32(n >> 4)) // Uint32(work.group >> 4)
        words += memory.load("global.nc", scales + Int64(group) * 4, 4, when=(k < sizes.k) & (n < sizes.n))
    return words


def read(config: Any, stage: Stage, fetched: list[Uint32], k_left: Int32, warp: Int32) -> list[tuple]:
    """For each 32 values of k, the thread's four words and the lane's scale."""
    first = stage.weights + memory.swizzled(cute.arch.lane_idx(), warp * WARP_WEIGHTS)
    return [
        (memory.load_matrices(first + part * 32 * memory.LINE_BYTES, transposed=True), scales)
        for part, scales in enumerate(fetched)
    ]


def decode(config: Any, parts: list[tuple], half: int) -> list[list[Uint32]]:
    """The first or the second half of a step for both rows, scaled in float32 and rounded to 16-bit pairs."""
    rows: list[list[Uint32]] = [[], []]
    first_k = wgmma.first_of_thread()[1]
    for words, scales in parts[2 * half : 2 * half + 2]:
        for index, word in enumerate(words):
            values = convert.widen([word], E4M3) if config.weights.is_e4m3fn else _widen_deepspeed(word)
            lanes = (8 * index + first_k, 8 * index + first_k + 1)
            factors = [cute.arch.shuffle_sync(scales.bitcast(Float32), lane) for lane in lanes]
            for row, pairs in enumerate(rows):
                pairs += convert.narrow(list(map(convert.multiply, values[row::2], factors)), config.operand)
    return rows


def _widen_deepspeed(word: Uint32) -> list[Float32]:
    """Every byte is ±2^(e − 7) · (1 + m/8): there is no zero, no subnormal and no NaN."""
    even, odd = (
        (((spread >> 4) & 0x07F007F0) + _EXPONENT_GAP * 0x00010001) | (spread & Uint32(0x80008000))
        for spread in (word << 8, word)
    )
    first, third, second, fourth = convert.widen([even, odd], BF16)
    return [first, second, third, fourth]
