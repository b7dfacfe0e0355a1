"""Fold the E8M0 scales of K-major A and B into e4m3 elements, leaving one power of two for each row.

A row's blocks are shifted down by how far their scale is below the row's largest. An MXFP4 block comes
through exactly for 14 such steps. An MXFP8 block already fills e4m3's range, and loses its smallest values.
A warp takes one segment of one row, and finds the row's largest scale while its elements are on their way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, convert, memory, ptx, scheduler
from gemm_amax_kernels.common.arguments import Layout, Sizes
from gemm_amax_kernels.common.formats import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    BF16,
    E4M3,
    E8M0,
    F16,
    Blocking,
    ceil_div,
)
from gemm_amax_kernels.sm90.dense.config import FoldConfig

WARPS, RUNS, RUN = 8, 8, 16  # a thread takes 8 runs of 16 elements
WARP_K = 32 * RUN
SEGMENT = RUNS * WARP_K
NAN_SCALE = 255
FP4_HEADROOM = 6  # 6 × 2^6 is still below e4m3's 448
_E2M1_IN_F16X2 = (0x38000000, 0x3E003C00, 0x42004000, 0x46004400)


class Job(NamedTuple):
    """One operand, and where it goes. Rows of `folded` are contiguous."""

    elements: Int64
    scales: Int64
    folded: Int64
    row_scales: Int64
    rows: Int32
    layout: Layout


def count_tiles(rows: Int32, sizes: Sizes) -> Int32:
    return ceil_div(rows, WARPS) * ceil_div(sizes.k, SEGMENT) * sizes.l


@cute.jit
def launch(
    config: Constexpr[FoldConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    a_folded: cute.Pointer,
    b_folded: cute.Pointer,
    a_row_scales: cute.Pointer,
    b_row_scales: cute.Pointer,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    sizes: Sizes,
    a_layout: Layout,
    b_layout: Layout,
    stream: CUstream,
) -> None:
    """K is a multiple of 32, and scale padding is zero."""
    a_job = Job(a.toint(), sfa.toint(), a_folded.toint(), a_row_scales.toint(), sizes.m, a_layout)
    b_job = Job(b.toint(), sfb.toint(), b_folded.toint(), b_row_scales.toint(), sizes.n, b_layout)
    kernel(config, a_job, b_job, amax_word.toint(), fresh_amax, sizes).launch(
        grid=(count_tiles(sizes.m, sizes) + count_tiles(sizes.n, sizes), 1, 1),
        block=(32 * WARPS, 1, 1),
        min_blocks_per_mp=4,
        preferred_smem_carveout=0,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[FoldConfig], a_job: Job, b_job: Job, amax_word: Int64, fresh_amax: Int32, sizes: Sizes
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    amax.prepare(amax_word, fresh_amax)
    tile, b_tiles = cute.arch.block_idx()[0], count_tiles(sizes.n, sizes)
    if tile < b_tiles:
        fold_tile(config.blocking, b_job, sizes.k, tile)
    else:
        fold_tile(config.blocking, a_job, sizes.k, tile - b_tiles)


@cute.jit
def fold_tile(blocking: Constexpr[Blocking], job: Job, k: Int32, tile: Int32) -> None:
    rest, segment = scheduler.divide(tile, ceil_div(k, SEGMENT))
    batch, tile_row = scheduler.divide(rest, ceil_div(job.rows, WARPS))
    row = tile_row * WARPS + cute.arch.warp_idx()
    if row < job.rows:
        first_k = segment * SEGMENT + cute.arch.lane_idx() * RUN
        scales = memory.scale_address(job.scales, job.rows, k // blocking.size, row, Int32(0), batch)
        runs = load_runs(
            blocking, memory.line_address(job.elements, job.layout.strides, row, batch), scales, first_k, k
        )
        top = largest_scale(scales, ceil_div(k, blocking.size * ATOM_BLOCKS))
        flat_row = Int64(batch) * Int64(job.rows) + Int64(row)
        store_runs(blocking, runs, top, job.folded + flat_row * Int64(k), first_k, k)
        row_scale = convert.widen([convert.scale_to_bf16x2(top, E8M0)], BF16)[0] * 2.0 ** -headroom(blocking)
        memory.store(
            "global", job.row_scales + 4 * flat_row, [row_scale.bitcast(Uint32)], 4, when=first_k == 0
        )


def headroom(blocking: Blocking) -> int:
    return FP4_HEADROOM if blocking.bits == 4 else 0


def load_runs(blocking: Blocking, elements: Int64, scales: Int64, first_k: Int32, k: Int32) -> list[tuple]:
    """Each run's words and scale byte."""
    size, (block, _) = RUN * blocking.bits // 8, scheduler.divide(first_k, blocking.size)
    elements += Int64((first_k >> 4) * size)
    scales += Int64(memory.scale_offset(Int32(0), block))
    atoms_per_run = WARP_K // blocking.size // ATOM_BLOCKS
    runs = []
    for run in range(RUNS):
        inside = first_k + run * WARP_K < k
        words = memory.load("global.nc", elements + run * 32 * size, size, when=inside)
        runs.append(
            (words, *memory.load("global.nc", scales + run * atoms_per_run * ATOM_BYTES, 1, when=inside))
        )
    return runs


@cute.jit
def largest_scale(scales: Int64, atoms: Int32) -> Uint32:
    """Of a row, leaving out NaN. Adding one wraps that byte around to the least."""
    top = Uint32(1)
    for atom in cutlass.range(cute.arch.lane_idx(), atoms, 32, unroll=2):
        word = memory.load("global.nc", scales + Int64(atom) * ATOM_BYTES, ATOM_BLOCKS)[0]
        for byte in cutlass.range_constexpr(ATOM_BLOCKS):
            top = cutlass.max(top, ((word >> 8 * byte) + 1) & 0xFF)
    return ptx.fetch([Uint32], "redux.sync.max.u32 $0, $1, 0xffffffff;", top)[0] - 1


def store_runs(
    blocking: Blocking, runs: list[tuple], top: Uint32, folded: Int64, first_k: Int32, k: Int32
) -> None:
    for run, (words, scale) in enumerate(runs):
        factor = shift_factor(Int32(top - scale) - headroom(blocking), is_nan=scale == NAN_SCALE)
        if blocking.bits == 8:
            words = [shift(convert.fp8_to_f16x2(word, E4M3), factor) for word in words]
        else:
            table = (shift(_E2M1_IN_F16X2[:2], factor), shift(_E2M1_IN_F16X2[2:], factor))
            words = [four for word in words for four in convert.look_up_e2m1(word, table)]
        at = first_k + run * WARP_K
        memory.store("global", folded + Int64(at), words, RUN, when=at < k)


def shift_factor(steps_down: Int32, is_nan: cutlass.Boolean) -> Uint32:
    """2^-steps as two float16, in which it rounds to zero well after every element has."""
    factor = ((127 - cutlass.min(steps_down, 126)) << 23).bitcast(Float32)
    factor = cutlass.select_(is_nan, Float32(float("nan")), factor)
    return convert.narrow([factor, factor], F16)[0]


def shift(pairs: Sequence[Uint32 | int], factor: Uint32) -> Uint32:
    """Two pairs of float16, times `factor`, as four e4m3."""
    text = """{
        .reg .b32 first, second;
        .reg .b16 low, high;
        mul.rn.f16x2 first, $1, $3;
        mul.rn.f16x2 second, $2, $3;
        cvt.rn.satfinite.e4m3x2.f16x2 low, first;
        cvt.rn.satfinite.e4m3x2.f16x2 high, second;
        mov.b32 $0, {low, high};
    }"""
    return ptx.compute(Uint32, text, *map(Uint32, pairs), factor)
