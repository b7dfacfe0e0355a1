"""(K, N) fp8 weights with a float32 scale for each group of consecutive bytes, to wgmma's register operand.

A transposing `ldmatrix` takes the bytes of two neighbouring n for one 16-bit value, and hands a lane two k
of each. Those n serve as its upper and lower row. Groups are multiples of 16, so a warp's 16 n share one
scale at each k.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, tma, wgmma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import F32
from gemm_amax_kernels.config.narrow import CREW_WARPS, STEP_K, NarrowConfig
from gemm_amax_kernels.config.schedulers import SplitKWork
from gemm_amax_kernels.formats import groupwise
from gemm_amax_kernels.mainloop.narrow import layout
from gemm_amax_kernels.mainloop.narrow.layout import Stage
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.work_tile import WorkTile

WARP_WEIGHTS = groupwise.GRANULE
_K_PER_COPY = 32 // CREW_WARPS


def describe(config: NarrowConfig, b: Matrix, sizes: Sizes) -> tuple[TensorMap, TensorMap]:
    """The scales need no map."""
    weights = tma.describe(b.elements, (sizes.n, sizes.k, sizes.l), b.layout.strides, STEP_K, streamed=True)
    return weights, weights


def boxes(kind: Any, tile: WorkTile, step: Int32) -> list[tuple]:
    return [(tile.n, step * STEP_K, tile.batch)]


def thread_rows(warp: Int32) -> tuple[Int32, Int32]:
    row = WARP_WEIGHTS * warp + 2 * wgmma.first_of_thread()[0]
    return row, row + 1


@cute.jit
def load_scales(
    config: Constexpr[NarrowConfig], scales: Int64, sizes: Sizes, work: SplitKWork, tile: WorkTile
) -> None:
    """A warp gathers them. Lane i copies those of math warp i % 8, at every fourth k."""
    first_k, warp = scheduler.divide(cute.arch.lane_idx(), CREW_WARPS)
    # Columns past N are not stored, so any scale will do for them.
    n = cutlass.min(tile.n + warp * WARP_WEIGHTS, sizes.n - WARP_WEIGHTS)
    groups_per_row, straddling = scheduler.divide(sizes.n, work.group)
    cute.arch.griddepcontrol_wait()
    for turn in cutlass.range(tile.k_tiles, unroll=1):
        layout.ring(config).wait_empty(turn)
        target = layout.stage(config, turn).scales + warp * config.weights.scale_pitch + 4 * first_k
        start = (tile.k_begin + turn) * STEP_K
        if (straddling == 0) & (start + STEP_K <= sizes.k):
            # The usual case has a stride, which spares a division for each copy.
            source = groupwise.scale_address(scales, start + first_k, n, sizes.n, work.group)
            for k in cutlass.range_constexpr(0, STEP_K, _K_PER_COPY):
                _copy(target + 4 * k, source + Int64(4 * groups_per_row) * k, Int32(4))
        else:
            for later in cutlass.range(0, STEP_K, _K_PER_COPY, unroll=4):
                at = start + first_k + later
                address = groupwise.scale_address(
                    scales, cutlass.min(at, sizes.k - 1), n, sizes.n, work.group
                )
                _copy(target + 4 * later, address, ptx.select(at < sizes.k, Int32(4), Int32(0)))
        ptx.emit("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", layout.ring(config).full(turn))


def _copy(target: Int32, source: Int64, size: Int32) -> None:
    """One word, or with a `size` of 0 a zero."""
    ptx.emit("cp.async.ca.shared.global [$0], [$1], 4, $2;", target, source, size)


class Loaded(NamedTuple):
    words: list[Uint32]  # each with two k of both rows
    scales: Int32  # the address of the first two


def find_offsets(config: Any, warp: Int32) -> Int32:
    """The warp is all that `read` needs."""
    return warp


def read(config: Any, stage: Stage, k_left: Int32, warp: Int32) -> Loaded:
    first = stage.weights + memory.swizzled(cute.arch.lane_idx(), warp * WARP_WEIGHTS)
    addresses = (first + k * memory.LINE_BYTES for k in range(0, STEP_K, 32))
    words = [word for address in addresses for word in memory.load_matrices(address, transposed=True)]
    return Loaded(words, stage.scales + warp * config.weights.scale_pitch + 4 * wgmma.first_of_thread()[1])


def decode(config: Any, loaded: Loaded) -> Iterator[list[list[Uint32]]]:
    """Each half of a step for both rows, scaled in float32 and rounded to 16-bit pairs."""
    return (_decode(config, loaded, half) for half in (0, 1))


def _decode(config: Any, loaded: Loaded, half: int) -> list[list[Uint32]]:
    rows: list[list[Uint32]] = [[], []]
    count = len(loaded.words) // 2
    for index in range(half * count, (half + 1) * count):
        values = groupwise.widen(loaded.words[index], config.weights.byte)
        factors = convert.widen(memory.load("shared", loaded.scales + 4 * 8 * index, 8), F32)
        for row, pairs in enumerate(rows):
            pairs += convert.narrow(list(map(convert.multiply, values[row::2], factors)), config.operand)
    return rows
