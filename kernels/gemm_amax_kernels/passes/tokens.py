"""Rewrite A as the bfloat16 token matrix, in the `order` that `scaled_weights` decodes B in.

Rows are padded with zeros to whole steps. A float16 token takes two rows, which add up to it exactly.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.arguments import Layout, Sizes
from gemm_amax_kernels.config.formats import BF16, F16, Blocking, Number, ceil_div
from gemm_amax_kernels.config.narrow import STEP_K
from gemm_amax_kernels.config.passes import TokensConfig
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.formats import order
from gemm_amax_kernels.scheduler import static as scheduler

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
    kernel(
        config, a.toint(), sfa.toint(), tokens.toint(), amax_word.toint(), fresh_amax, sizes, layout
    ).launch(**launch_options(count_ctas(sizes)), stream=stream)


def count_ctas(sizes: Sizes) -> Int32:
    threads = Int64(sizes.l * sizes.m) * Int64(ceil_div(sizes.k, STEP_K) * RUNS_PER_STEP)
    return Int32(ceil_div(threads, THREADS))


def launch_options(ctas: Int32) -> dict[str, Any]:
    return {"grid": (ctas, 1, 1), "block": (THREADS, 1, 1), "preferred_smem_carveout": 100, "use_pdl": True}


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
    rewrite_run(config, a, sfa, tokens, sizes, layout, cute.arch.block_idx()[0])


def rewrite_run(
    config: TokensConfig, a: Int64, sfa: Int64, tokens: Int64, sizes: Sizes, layout: Layout, cta: Int32
) -> None:
    runs = ceil_div(sizes.k, STEP_K) * RUNS_PER_STEP
    flat_row, run = scheduler.divide(cta * THREADS + cute.arch.thread_idx()[0], runs)
    batch, row = scheduler.divide(flat_row, sizes.m)
    exists = batch < sizes.l
    parts = load_run(
        config.source, a, sfa, sizes, layout, row, run * RUN, batch, when=exists & (run * RUN < sizes.k)
    )
    # Run 4t + w of a step is pairs 4w to 4w + 3 of decoding lane t. After the transpose, its thread has pair
    # 4w + t of all four lanes, which is chunk 4w + t: the two base-4 digits swap, and run 6 writes chunk 9.
    chunk = (run & -RUNS_PER_STEP) + 4 * (run & 3) + (run >> 2 & 3)
    for part, pairs in enumerate(parts):
        words = order.transpose_lanes(order.four_apart(pairs) if config.weight_bits == 4 else pairs, apart=4)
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
    return [
        [
            convert.multiply_bf16x2(pair, scale)
            for pair in convert.stored_to_bf16x2(words, source.bits, layout.is_e5m2)
        ]
    ]


def split_float16(words: list[Uint32]) -> list[list[Uint32]]:
    """The leading 8 of 11 significant bits, and the other 3. An infinity is all in the first."""
    values = convert.widen(words, F16)
    highs = [(value.bitcast(Uint32) & Uint32(0xFFFF0000)).bitcast(Float32) for value in values]
    lows = [
        ptx.select(value == high, Float32(0), value - high) for value, high in zip(values, highs, strict=True)
    ]
    return [convert.narrow(highs, BF16), convert.narrow(lows, BF16)]
