"""Rewrite A as the bfloat16 token matrix, in the order of K that `scaled_weights` decodes B in.

Within a step of 128, the r-th pair that lane t decodes from B meets word 4r + t of the token's row. Rows
are padded with zeros to whole steps. A float16 token takes two rows, which add up to it exactly.

For example, lane 1 decodes k = 32 to 63. With fp8 weights its pairs are (32, 33), (34, 35), …, so those
values of A go to words 1, 5, … With fp4 weights they are (32, 36), (33, 37), (34, 38), (35, 39), (40, 44), …
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, convert, memory, scheduler
from gemm_amax_kernels.common.arguments import Layout, Sizes
from gemm_amax_kernels.common.formats import BF16, E2M1, E4M3, E5M2, F16, Blocking, Number, ceil_div
from gemm_amax_kernels.sm90.streaming.config import STEP_K, TokensConfig

THREADS = 256
RUN = 8  # values to a thread
RUNS_PER_STEP = STEP_K // RUN


@cute.jit
def launch(
    config: Constexpr[TokensConfig],
    a: cute.Pointer,
    sfa: cute.Pointer,
    tokens: cute.Pointer,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    sizes: Sizes,
    layout: Layout,
    stream: CUstream,
) -> None:
    """A is K-major, and K a multiple of 8."""
    threads = Int64(sizes.l * sizes.m) * Int64(ceil_div(sizes.k, STEP_K) * RUNS_PER_STEP)
    kernel(
        config, a.toint(), sfa.toint(), tokens.toint(), amax_word.toint(), fresh_amax, sizes, layout
    ).launch(
        grid=(Int32(ceil_div(threads, THREADS)), 1, 1),
        block=(THREADS, 1, 1),
        preferred_smem_carveout=100,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[TokensConfig],
    a: Int64,
    sfa: Int64,
    tokens: Int64,
    amax_word: Int64,
    fresh_amax: Int32,
    sizes: Sizes,
    layout: Layout,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    amax.prepare(amax_word, fresh_amax)
    runs = ceil_div(sizes.k, STEP_K) * RUNS_PER_STEP
    flat_row, run = scheduler.divide(cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0], runs)
    batch, row = scheduler.divide(flat_row, sizes.m)
    exists = batch < sizes.l
    parts = load_run(
        config.source, a, sfa, sizes, layout, row, run * RUN, batch, when=exists & (run * RUN < sizes.k)
    )
    # Run 4t + w of a step is pairs 4w to 4w + 3 of decoding lane t. After the transpose, its thread has pair
    # 4w + t of all four lanes, which is chunk 4w + t: the two base-4 digits swap, and run 6 writes chunk 9.
    chunk = (run & -RUNS_PER_STEP) + 4 * (run & 3) + (run >> 2 & 3)
    for part in cutlass.range_constexpr(len(parts)):
        words = transpose_lanes(
            four_apart(parts[part]) if cutlass.const_expr(config.weight_bits == 4) else parts[part]
        )
        index = Int64(flat_row * len(parts) + part) * Int64(runs) + Int64(chunk)
        memory.store("global", tokens + index * memory.CHUNK_BYTES, words, memory.CHUNK_BYTES, when=exists)


def load_run(
    source: Blocking | Number,
    a: Int64,
    sfa: Int64,
    sizes: Sizes,
    layout: Layout,
    row: Int32,
    k: Int32,
    batch: Int32,
    when: cutlass.Boolean,
) -> list[list[Uint32]]:
    """For each of the token's rows, four pairs of neighbouring values."""
    address = memory.line_address(a, layout.strides, row, batch) + Int64((k >> 3) * source.bits)
    words = memory.load("global", address, source.bits, when)
    if not isinstance(source, Blocking):
        return split_float16(words) if source == F16 else [words]
    address = memory.scale_address(sfa, sizes.m, ceil_div(sizes.k, source.size), row, k // source.size, batch)
    scale = convert.scale_to_bf16x2(memory.load("global", address, 1, when)[0], source.scale)
    return [[convert.multiply_bf16x2(pair, scale) for pair in widen_elements(source, words, layout)]]


def widen_elements(blocking: Blocking, words: list[Uint32], layout: Layout) -> list[Uint32]:
    if blocking.bits == 4:
        return convert.to_bf16x2(words, E2M1)
    both = zip(convert.to_bf16x2(words, E5M2), convert.to_bf16x2(words, E4M3), strict=True)
    return [cutlass.select_(layout.is_e5m2 != 0, *options) for options in both]


def split_float16(words: list[Uint32]) -> list[list[Uint32]]:
    """The leading 8 of 11 significant bits, and the other 3. An infinity is all in the first."""
    values = convert.widen(words, F16)
    highs = [(value.bitcast(Uint32) & Uint32(0xFFFF0000)).bitcast(Float32) for value in values]
    lows = [
        cutlass.select_(value == high, Float32(0), value - high)
        for value, high in zip(values, highs, strict=True)
    ]
    return [convert.narrow(highs, BF16), convert.narrow(lows, BF16)]


def transpose_lanes(words: list[Uint32]) -> list[Uint32]:
    """A 4 × 4 matrix whose rows are in lanes 4 apart, by swapping blocks of one and then of two.

    lane 0    a0 a1 a2 a3      a0 b0 a2 b2      a0 b0 c0 d0
    lane 4    b0 b1 b2 b3  →   a1 b1 a3 b3  →   a1 b1 c1 d1
    lane 8    c0 c1 c2 c3      c0 d0 c2 d2      a2 b2 c2 d2
    lane 12   d0 d1 d2 d3      c1 d1 c3 d3      a3 b3 c3 d3
    """
    words = list(words)
    for size in (1, 2):
        is_second = (cute.arch.lane_idx() & 4 * size) != 0
        for first in (index for index in range(4) if not index & size):
            given = cutlass.select_(is_second, words[first], words[first + size])
            taken = cute.arch.shuffle_sync_bfly(given, 4 * size)
            words[first] = cutlass.select_(is_second, taken, words[first])
            words[first + size] = cutlass.select_(is_second, words[first + size], taken)
    return words


def four_apart(pairs: list[Uint32]) -> list[Uint32]:
    """(0, 1), (2, 3), (4, 5), (6, 7) become (0, 4), (1, 5), (2, 6), (3, 7)."""
    return [
        convert.permute(pairs[half], pairs[half + 2], which) for half in (0, 1) for which in (0x5410, 0x7632)
    ]
