"""(K, N) fp8 weights with a float32 scale for each group of consecutive bytes, to wgmma's register operand.

A transposing `ldmatrix` takes the bytes of two neighbouring n for one 16-bit value, and hands a lane two k
of each. Those n serve as its upper and lower row. Groups are multiples of 16, so a warp's 16 n share one
scale at each k.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.common import convert, memory, ptx, scheduler, tma
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import F32
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm90 import grouped, wgmma
from gemm_amax_kernels.sm90.streaming import layout
from gemm_amax_kernels.sm90.streaming.config import STEP_K, TEAM_WARPS, StreamConfig, Work
from gemm_amax_kernels.sm90.streaming.layout import Place, Stage

WARP_WEIGHTS = grouped.GRANULE
_K_PER_COPY = 32 // TEAM_WARPS


def describe(
    kind: Any, elements: Int64, scales: Int64, sizes: Sizes, work: Work
) -> tuple[TensorMap, TensorMap]:
    """The scales need no map."""
    weights = tma.describe(elements, (sizes.n, sizes.k, sizes.l), work.weight_strides, STEP_K, streamed=True)
    return weights, weights


def boxes(kind: Any, place: Place, step: Int32) -> list[tuple]:
    return [(place.weight_row, step * STEP_K, place.batch)]


def thread_rows(warp: Int32) -> tuple[Int32, Int32]:
    row = WARP_WEIGHTS * warp + 2 * wgmma.first_of_thread()[0]
    return row, row + 1


@cute.jit
def load_scales(
    config: Constexpr[StreamConfig], scales: Int64, sizes: Sizes, work: Work, place: Place
) -> None:
    """A warp gathers them, as their addresses follow no stride. Outside the weight they are zero."""
    first_k, warp = scheduler.divide(cute.arch.lane_idx(), TEAM_WARPS)
    k, n = place.first_step * STEP_K + first_k, place.weight_row + warp * WARP_WEIGHTS
    index, granule = grouped.find_group(k, n, sizes.n, work.group)
    index_step, granule_step = grouped.find_group(Int32(_K_PER_COPY), Int32(0), sizes.n, work.group)
    granules = Uint32(work.group // grouped.GRANULE)
    end = cutlass.select_(n < sizes.n, sizes.k, Int32(0))
    cute.arch.griddepcontrol_wait()
    for turn in cutlass.range(place.steps, unroll=1):
        layout.ring(config).wait_empty(turn)
        target = layout.stage(config, turn).scales + warp * config.weights.scale_pitch + 4 * first_k
        for copy in cutlass.range_constexpr(STEP_K // _K_PER_COPY):
            source = scales + Int64(cutlass.select_(k < end, index, Uint32(0))) * 4
            size = cutlass.select_(k < end, Int32(4), Int32(0))
            ptx.emit(
                "cp.async.ca.shared.global [$0], [$1], 4, $2;", target + 4 * _K_PER_COPY * copy, source, size
            )
            carry = granule + granule_step >= granules
            granule = granule + granule_step - cutlass.select_(carry, granules, Uint32(0))
            index, k = index + index_step + Uint32(carry), k + _K_PER_COPY
        ptx.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", layout.ring(config).full(turn))


class Loaded(NamedTuple):
    words: list[Uint32]  # each with two k of both rows
    scales: Int32  # the address of the first two


def read(config: Any, stage: Stage, k_left: Int32, warp: Int32) -> Loaded:
    first = stage.weights + memory.swizzled(cute.arch.lane_idx(), warp * WARP_WEIGHTS)
    addresses = (first + k * memory.LINE_BYTES for k in range(0, STEP_K, 32))
    words = [word for address in addresses for word in memory.load_matrices(address, transposed=True)]
    return Loaded(words, stage.scales + warp * config.weights.scale_pitch + 4 * wgmma.first_of_thread()[1])


def decode(config: Any, loaded: Loaded, half: int) -> list[list[Uint32]]:
    """The first or the second half of a step for both rows, scaled in float32 and rounded to 16-bit pairs."""
    rows: list[list[Uint32]] = [[], []]
    count = len(loaded.words) // 2
    for index in range(half * count, (half + 1) * count):
        values = grouped.widen(loaded.words[index], config.weights.is_e4m3fn)
        factors = convert.widen(memory.load("shared", loaded.scales + 4 * 8 * index, 8), F32)
        for row, pairs in enumerate(rows):
            pairs += convert.narrow(list(map(convert.multiply, values[row::2], factors)), config.operand)
    return rows
