"""Rewrite A as the bfloat16 token matrix, in the order of K that `scaled_weights` decodes B in.

Within a step of 128, the r-th pair that lane t decodes from B meets word 4r + t of the token's row. Rows
are padded with zeros to whole steps. A float16 token takes two rows, which add up to it exactly.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, convert, memory, scheduler
from gemm_amax_kernels.common.arguments import Operand, Sizes
from gemm_amax_kernels.common.formats import BF16, E2M1, E4M3, E5M2, F16, Blocking, Number, ceil_div
from gemm_amax_kernels.sm90.streaming.config import STEP_K, TokensConfig

THREADS = 128
RUN = 8  # a thread takes the same run of 8 values from each lane's 32
LANE_K = STEP_K // 4
THREADS_PER_STEP = LANE_K // RUN


@cute.jit
def launch(
    config: Constexpr[TokensConfig],
    a: cute.Pointer,
    sfa: cute.Pointer,
    tokens: cute.Pointer,
    amax_to_clear: cute.Pointer,
    sizes: Sizes,
    layout: Operand,
    stream: CUstream,
) -> None:
    """A is K-major, and K a multiple of 8."""
    threads = Int64(sizes.l * sizes.m) * Int64(ceil_div(sizes.k, STEP_K) * THREADS_PER_STEP)
    kernel(config, a.toint(), sfa.toint(), tokens.toint(), amax_to_clear.toint(), sizes, layout).launch(
        grid=(Int32(ceil_div(threads, THREADS)), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
    )


@cute.kernel
def kernel(
    config: Constexpr[TokensConfig],
    a: Int64,
    sfa: Int64,
    tokens: Int64,
    amax_word: Int64,
    sizes: Sizes,
    layout: Operand,
) -> None:
    # In this order: the GEMM reads B as soon as it starts, and the kernel before us may be writing it.
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    amax.clear(amax_word)
    steps = ceil_div(sizes.k, STEP_K)
    rest, run = scheduler.divide(
        cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0], THREADS_PER_STEP
    )
    flat_row, step = scheduler.divide(rest, steps)
    batch, row = scheduler.divide(flat_row, sizes.m)
    if batch < sizes.l:
        runs = load_runs(config.source, a, sfa, sizes, layout, row, step * STEP_K + run * RUN, batch)
        store_runs(config, runs, tokens, flat_row, step, steps, run)


def load_runs(
    source: Blocking | Number,
    a: Int64,
    sfa: Int64,
    sizes: Sizes,
    layout: Operand,
    row: Int32,
    first_k: Int32,
    batch: Int32,
) -> list[list[list[Uint32]]]:
    """For each of the token's rows, for each lane, four pairs of neighbouring values."""
    line = memory.line_address(a, layout.strides, row, batch)
    runs = []
    for lane in range(4):
        k = first_k + lane * LANE_K
        words = memory.load("global", line + Int64((k >> 3) * source.bits), source.bits, when=k < sizes.k)
        if isinstance(source, Blocking):
            address = memory.scale_address(
                sfa, sizes.m, ceil_div(sizes.k, source.size), row, k // source.size, batch
            )
            (code,) = memory.load("global", address, 1, when=k < sizes.k)
            scale = convert.scale_to_bf16x2(code, source.scale)
            words = [convert.multiply_bf16x2(pair, scale) for pair in widen_elements(source, words, layout)]
        runs.append(split_float16(words) if source == F16 else [words])
    return [list(part) for part in zip(*runs, strict=True)]


def widen_elements(blocking: Blocking, words: list[Uint32], layout: Operand) -> list[Uint32]:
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


def store_runs(
    config: TokensConfig,
    parts: list[list[list[Uint32]]],
    tokens: Int64,
    row: Int32,
    step: Int32,
    steps: Int32,
    run: Int32,
) -> None:
    for part, lanes in enumerate(parts):
        if config.weight_bits == 4:
            lanes = [four_apart(pairs) for pairs in lanes]
        start = tokens + (Int64(row * len(parts) + part) * Int64(steps) + Int64(step)) * (2 * STEP_K)
        for pair, words in enumerate(zip(*lanes, strict=True)):
            memory.store("global", start + Int64(64 * run) + 16 * pair, list(words), memory.CHUNK_BYTES)


def four_apart(pairs: list[Uint32]) -> list[Uint32]:
    """Values i and i + 4, from pairs of neighbours."""
    return [
        convert.permute(pairs[half], pairs[half + 2], which) for half in (0, 1) for which in (0x5410, 0x7632)
    ]
