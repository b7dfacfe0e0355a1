"""Cᵀ = B·Aᵀ, since an MMA always has 128 rows, but may have as few as 8 columns.

    loader ──▶ stages ──▶ issuer ──▶ accumulator ──▶ sums in shared memory ──▶ C, amax
                                                     of the cluster's CTAs

A cluster has 128 weights and all tokens, and each of its CTAs one split of K. They share no operand.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, GridConstant, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, memory, tcgen05
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Layout, Schedule, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import SUMS_PITCH, Work
from gemm_amax_kernels.config.swapped import SwappedConfig
from gemm_amax_kernels.config.tcgen05 import CHUNK_COLUMNS, CTA_ROWS, EPILOGUE_WARPS, MainLoop
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.epilogue import narrow as epilogue
from gemm_amax_kernels.mainloop.narrow.layout import Place
from gemm_amax_kernels.mainloop.tcgen05 import cta, load
from gemm_amax_kernels.mainloop.tcgen05.load import Maps, Source
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.static import Seat, Tile
from gemm_amax_kernels.scheduler.walk import Job


class SplitWalk(NamedTuple):
    """It has one job."""

    place: Place
    k: Int32

    @property
    def schedule(self) -> Schedule:
        return alone()

    def seat(self) -> Seat:
        rank = cute.arch.block_idx_in_cluster()
        return Seat(rank, Int32(0), Int32(0), Int32(1) << rank, Int32(1) << rank)

    def patches(self) -> tuple[Int32, Int32, Int32]:
        return Int32(0), Int32(1), Int32(1)

    def job(self, config: MainLoop, seat: Seat, patch: Int32) -> Job:
        _, row, batch, first, steps = self.place
        end_k = cutlass.min((first + steps) * config.tile_k, self.k)
        return Job(Tile(row, Int32(0), batch), row, first * config.tile_k, end_k)


def alone() -> Schedule:
    return Schedule(*[Int32(1)] * len(Schedule._fields))


@cute.jit
def launch(
    config: Constexpr[SwappedConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    c: cute.Pointer,
    amax_word: cute.Pointer,
    terms: Affine,
    sizes: Sizes,
    a_layout: Layout,
    b_layout: Layout,
    work: Work,
    stream: CUstream,
) -> None:
    tokens = Source(a.toint(), a_layout.strides, sizes.m, sfa.toint(), sizes.m)
    weights = Source(b.toint(), b_layout.strides, sizes.n, sfb.toint(), sizes.n)
    maps = load.describe(config, weights, tokens, sizes, alone())
    instruction = tcgen05.instruction_descriptor(config, b_layout.is_e5m2, a_layout.is_e5m2)
    kernel(config, *maps, c.toint(), amax_word.toint(), instruction, terms, sizes, work).launch(
        grid=(ceil_div(sizes.n, CTA_ROWS) * sizes.l * work.splits, 1, 1),
        cluster=(work.splits, 1, 1),
        **cta.launch_options(config),
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[SwappedConfig],
    weight_map: GridConstant[TensorMap],
    token_map: GridConstant[TensorMap],
    weight_scale_map: GridConstant[TensorMap],
    token_scale_map: GridConstant[TensorMap],
    last_map: GridConstant[TensorMap],
    c: Int64,
    amax_word: Int64,
    instruction: Int32,
    terms: Affine,
    sizes: Sizes,
    work: Work,
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    maps = Maps(weight_map, token_map, weight_scale_map, token_scale_map, last_map)
    place = find_place(config, sizes, work.splits)
    tmem = cta.set_up(config, maps, alone(), warp)
    if warp < EPILOGUE_WARPS:
        column_terms = epilogue.fetch_terms(terms, sizes, place)
        leave_sums(config, cta.await_accumulator(config, tmem, warp, Int32(0)))
        cta.tear_down(config, tmem, warp)  # after whose barrier every CTA's sums are there
        amax.publish(
            epilogue.store_tokens(config, c, terms, column_terms, sizes, work, place, warp), amax_word
        )
    else:
        cta.fill_accumulators(config, tmem, maps, instruction, SplitWalk(place, sizes.k), warp)
        cta.tear_down(config, tmem, warp)
    # A CTA's sums must stay until the others have read them.
    cute.arch.sync_warp()
    barriers.sync_cluster()


def find_place(config: SwappedConfig, sizes: Sizes, splits: Int32) -> Place:
    batch, tile = scheduler.divide(cute.arch.cluster_idx()[0], ceil_div(sizes.n, CTA_ROWS))
    split, steps = cute.arch.block_idx_in_cluster(), ceil_div(sizes.k, config.tile_k)
    first, end = (scheduler.divide(steps * each, splits)[0] for each in (split, split + 1))
    return Place(Int32(0), tile * CTA_ROWS, batch, first, end - first)


def leave_sums(config: SwappedConfig, acc: Int32) -> None:
    """A thread has one weight's sums. The accumulator is full, so the MMAs are done with the stages."""
    column = memory.shared_base() + 4 * cute.arch.thread_idx()[0]
    for first in range(0, config.tile_n, CHUNK_COLUMNS):
        for token, value in enumerate(
            tcgen05.load_chunk(acc + first, min(config.tile_n, CHUNK_COLUMNS)), first
        ):
            memory.store("shared", column + token * SUMS_PITCH, [value.bitcast(Uint32)], 4)
