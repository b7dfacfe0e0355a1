"""Rewrite A as the token matrix of a GEMM, reading it once.

A CTA takes whole rows, because folding and NVFP4's scale for a token both need the row's largest value. A run
of it goes from its stored or plain form to elements and a scale byte, exactly as `quantize` would leave
them, and from there to bfloat16 or to folded e4m3.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.formats import E4M3, F32, FP4_HEADROOM, Rounding, ceil_div
from gemm_amax_kernels.config.rows import MAX_THREADS, NATURAL_ORDER, RUN, STEP_K, Job, RowsConfig, Spread
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.formats import folding, order, scales
from gemm_amax_kernels.scheduler import static as scheduler

_RUNS_PER_STEP = STEP_K // RUN


class Row(NamedTuple):
    """Where the thread's row is, and where it goes."""

    values: Int64
    block_scales: Int64
    tokens: Int64
    k: Int32
    runs: Int32
    is_e5m2: Int32
    order: Int32


class Run(NamedTuple):
    """`size` is a stored run's scale byte, or the bits of a plain one's largest magnitude."""

    words: list[Uint32]
    size: Uint32


@cute.jit
def launch(
    config: Constexpr[RowsConfig],
    job: Job,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    spread: Spread,
    stream: CUstream,
) -> None:
    kernel(config, job, amax_word.toint(), fresh_amax, spread).launch(
        **launch_options(count_ctas(job, spread), spread), stream=stream
    )


def count_ctas(job: Job, spread: Spread) -> Int32:
    return (job.sizes.l * job.sizes.m - 1) // spread.cta_rows + 1


def launch_options(ctas: Int32, spread: Spread) -> dict[str, Any]:
    return {
        "grid": (ctas, 1, 1),
        "block": (spread.row_threads, spread.cta_rows, 1),
        "max_number_threads": (MAX_THREADS, 1, 1),
        "smem": spread.shared_bytes,
        "preferred_smem_carveout": 100,
        "use_pdl": True,
    }


@cute.kernel
def kernel(
    config: Constexpr[RowsConfig], job: Job, amax_word: Int64, fresh_amax: Int32, spread: Spread
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    rewrite(config, job, cute.arch.block_idx()[0], spread, (amax_word, fresh_amax))


@cute.jit
def rewrite(
    config: Constexpr[RowsConfig], job: Job, cta: Int32, spread: Spread, amax_and_fresh: tuple = ()
) -> None:
    """It waits for the kernel before, and prepares any amax."""
    (thread, place, _), threads = cute.arch.thread_idx(), spread.row_threads
    index = Uint32(cta * spread.cta_rows) + Uint32(place)
    exists = index < Uint32(job.sizes.l * job.sizes.m)
    row = find_row(config, job, Int32(index), exists)
    cute.arch.griddepcontrol_wait()
    if cutlass.const_expr(len(amax_and_fresh)):
        amax.prepare(ptx.select(place == 0, amax_and_fresh[0], Int64(0)), amax_and_fresh[1])
    held = [load_run(config, row, thread + each * threads) for each in range(config.held_runs)]
    top = Uint32(0)
    if cutlass.const_expr(config.makes_scales):
        top = cutlass.max(*[run.size for run in held])
        for start in cutlass.range(config.held_runs * threads, row.runs, threads, unroll=1):
            top = cutlass.max(top, load_run(config, row, start + thread).size)
        top = largest_in_row(top, threads)
        given = memory.load_factor(ptx.select(exists, Int64(job.row_scales), Int64(0)), index)
        scale = [(row_scale(config, top) * given).bitcast(Uint32)]
        memory.store("global", job.target.scales + 4 * Int64(index), scale, 4, when=exists & (thread == 0))
    for each in cutlass.range_constexpr(config.held_runs):
        write_run(config, row, thread + each * threads, held[each], top)
    for start in cutlass.range(config.held_runs * threads, row.runs, threads, unroll=1):
        write_run(config, row, start + thread, load_run(config, row, start + thread), top)


def find_row(config: RowsConfig, job: Job, index: Int32, exists: Boolean) -> Row:
    """One that does not exist is empty."""
    sizes, runs = job.sizes, ceil_div(job.sizes.k, STEP_K) * _RUNS_PER_STEP
    (batch, row), blocks = scheduler.divide(index, sizes.m), ceil_div(sizes.k, config.blocking.size)
    return Row(
        memory.line_address(job.values, job.layout.strides, row, batch),
        memory.scale_address(job.block_scales, sizes.m, blocks, row, Int32(0), batch),
        job.target.tokens + Int64(index) * Int64(runs) * (RUN * config.operand.bits // 8),
        ptx.select(exists, Int32(sizes.k), Int32(0)),
        ptx.select(exists, Int32(runs), Int32(0)),
        job.layout.is_e5m2,
        job.target.order,
    )


def load_run(config: RowsConfig, row: Row, run: Int32) -> Run:
    """Past K it is zeros."""
    source, inside = config.source, run * RUN < row.k
    size, words = RUN * source.bits // 8, []
    for byte in range(0, size, CHUNK_BYTES):
        words += memory.load("global", row.values + Int64(run) * size + byte, min(size, CHUNK_BYTES), inside)
    if config.rounded_to is None:
        offset = memory.scale_offset(Int32(0), run // (config.blocking.size // RUN))
        return Run(words, *memory.load("global", row.block_scales + Int64(Uint32(offset)), 1, inside))
    largest = amax.of(convert.widen(words, F32) if source == F32 else amax.of_halves(words, config.plain))
    return Run(words, largest.bitcast(Uint32))


def largest_in_row(size: Uint32, threads: Int32) -> Uint32:
    """Both kinds of size order as integers, with NaN on top."""
    lane, text = cute.arch.lane_idx(), "redux.sync.max.u32 $0, $1, 0xffffffff;"
    of_warp = ptx.fetch([Uint32], text, size)
    thread, place, _ = cute.arch.thread_idx()
    words = memory.shared_base() + 4 * place * (threads >> 5)
    memory.store("shared", words + 4 * (thread >> 5), of_warp, 4, when=lane == 0)
    cute.arch.sync_threads()
    of_warps = memory.load("shared", words + 4 * lane, 4, when=32 * lane < threads)
    return ptx.fetch([Uint32], text, *of_warps)[0]


def choose_scale(config: RowsConfig, size: Uint32, top: Uint32) -> tuple[Uint32, Float32]:
    """A block's scale byte, and the factor that its plain values are multiplied by."""
    format, largest = config.rounded_to, size.bitcast(Float32)
    if format is None:
        return size, Float32(1)
    if format.has_global_scale:
        return scales.two_level(largest, row_scale(config, top))
    return scales.power_of_two(largest, ScaleRule.of(Rounding.UP, format.element))


def row_scale(config: RowsConfig, top: Uint32) -> Float32:
    if config.operand != E4M3:
        return scales.global_scale(top.bitcast(Float32))
    headroom = FP4_HEADROOM if config.blocking.bits == 4 else 0
    return folding.scale(choose_scale(config, top, top)[0]) * 2.0**-headroom


def as_stored(config: RowsConfig, run: Run, top: Uint32) -> Run:
    if config.rounded_to is None:
        return run
    size = run.size
    if config.blocking.size > RUN:  # the neighbouring lane has the other half of the block
        size = cutlass.max(size, cute.arch.shuffle_sync_bfly(size, 1))
    code, factor = choose_scale(config, size, top)
    values = [convert.multiply(value, factor) for value in convert.widen(run.words, config.plain)]
    return Run(convert.narrow(values, config.rounded_to.element), code)


def write_run(config: RowsConfig, row: Row, index: Int32, run: Run, top: Uint32) -> None:
    words, code = as_stored(config, run, top)
    if config.operand == E4M3:
        steps_down = Int32(choose_scale(config, top, top)[0] - code)
        store_run(row, index, [fold(config, words, steps_down)])
        return
    if config.rounded_to:
        pairs = convert.to_bf16x2(words, config.rounded_to.element)
    else:
        pairs = convert.stored_to_bf16x2(words, config.blocking.bits, row.is_e5m2)
    scale = convert.scale_to_bf16x2(code, config.blocking.scale)
    pairs = [convert.multiply_bf16x2(pair, scale) for pair in pairs]
    store_run(row, index, [pairs[:4], pairs[4:]])


def fold(config: RowsConfig, words: list[Uint32], steps_down: Int32) -> list[Uint32]:
    bits = config.blocking.bits
    return folding.apply(
        bits, words, folding.e2m1_table(steps_down) if bits == 4 else [folding.factor(steps_down)]
    )


@cute.jit
def store_run(row: Row, index: Int32, chunks: list[list[Uint32]]) -> None:
    """One chunk of e4m3, or two of bfloat16."""
    if row.order == NATURAL_ORDER:
        for later in cutlass.range_constexpr(len(chunks)):
            address = row.tokens + Int64(len(chunks) * index + later) * CHUNK_BYTES
            memory.store("global", address, chunks[later], CHUNK_BYTES, when=index < row.runs)
    elif cutlass.const_expr(len(chunks) == 1):
        store_in_order(row, index, chunks)
    elif row.order == 4:
        store_in_order(row, index, [order.four_apart(chunk) for chunk in chunks])
    else:
        store_in_order(row, index, chunks)


def store_in_order(row: Row, index: Int32, chunks: list[list[Uint32]]) -> None:
    """Runs 2t and 2t + 1 of a step meet decoding lane t: see `order`."""
    lane, first_run = (index >> 1) & 3, index & -_RUNS_PER_STEP
    for later, chunk in enumerate(chunks):
        place = first_run * len(chunks) + 4 * ((index & 1) * len(chunks) + later) + lane
        words = order.transpose_lanes(chunk, apart=2)
        memory.store(
            "global", row.tokens + Int64(place) * CHUNK_BYTES, words, CHUNK_BYTES, when=index < row.runs
        )
