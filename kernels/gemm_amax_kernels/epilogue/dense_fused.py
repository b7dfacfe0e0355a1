"""The dense kernel's epilogue with activations, gates and block-scaled outputs.

It computes C and not Cᵀ, so a warp has whole lines, and finishes them without waiting for any other.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.arguments import Finish, Sizes
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import F32
from gemm_amax_kernels.config.narrow import SUMS_PITCH, TILE_WEIGHTS
from gemm_amax_kernels.epilogue import activation as activations
from gemm_amax_kernels.epilogue import amax, cases, lines, output, runs
from gemm_amax_kernels.epilogue.lines import Lines
from gemm_amax_kernels.epilogue.output import Spot
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_CHUNKS = LINE_BYTES // CHUNK_BYTES
_QUARTERS = 4  # of a warp's part of the tile: its upper and lower rows, in the left and the right half


@cute.jit
def store_tile(
    config: Constexpr[DenseConfig],
    acc: cute.Tensor,
    finish: Finish,
    sizes: Sizes,
    tile: WorkTile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    """Store this warp's rows, and return `largest` with them included."""
    for index in cutlass.range_constexpr(len(cases.OF_ONE_MATRIX) + 1):
        case = (*cases.OF_ONE_MATRIX, cases.ANY)[index]
        if cases.find(finish, cases.OF_ONE_MATRIX) == case:
            finishing = finish_blocks if cases.has_scales(case) else finish_rows
            top = finishing(config, case, acc, cases.fix(finish, case), sizes, tile, warp)
            largest = amax.of([largest, top])
    return largest


def finish_blocks(
    config: DenseConfig,
    case: int,
    acc: cute.Tensor,
    finish: Finish,
    sizes: Sizes,
    tile: WorkTile,
    warp: Int32,
) -> Float32:
    """Lane t of a quad has every fourth gated value of a row's four blocks, and trades them for block t."""
    buffer = memory.shared_base() + config.staging_offset + warp * config.staging_bytes_per_warp
    lane, tops = cute.arch.lane_idx(), []
    for lower in (0, 8):
        pairs = [acc[index] for index in range(cute.size(acc)) if wgmma.offset(index)[0] == lower]
        run = trade(buffer, activations.gate(pairs, finish.activation))
        row, column = (
            tile.m + warp * config.warp_rows + lower + (lane >> 2),
            (tile.n >> 1) + (lane & 3) * runs.LENGTH,
        )
        spot = Spot(row, column, (row < sizes.m) & (2 * column < sizes.n))
        tops.append(runs.store(run, finish, Float32(1), spot, sizes))
    return amax.of(tops)


def trade(buffer: Int32, values: list[Float32]) -> list[Float32]:
    """Each lane has a line of `buffer`, where the lanes of its quad each leave two chunks."""
    lane, words = cute.arch.lane_idx(), convert.narrow(values, F32)
    cute.arch.sync_warp()  # with the readers of the lines before
    for chunk in range(_CHUNKS):
        line, byte = (lane & ~3) + chunk // 2, (2 * (lane & 3) + chunk % 2) * CHUNK_BYTES
        memory.store("shared", buffer + place(line, byte), words[4 * chunk :][:4], CHUNK_BYTES)
    cute.arch.sync_warp()
    chunks = [
        memory.load("shared", buffer + place(lane, chunk * CHUNK_BYTES), CHUNK_BYTES)
        for chunk in range(_CHUNKS)
    ]
    return convert.widen(
        [chunks[2 * (column % 4) + column // 16][column // 4 % 4] for column in range(runs.LENGTH)], F32
    )


def place(line: Int32, byte: Int32 | int) -> Int32:
    """Swizzled so that two quads meet all the banks, as they write and as they read."""
    return line * LINE_BYTES + (byte ^ ((line & 3) * 2 + (line >> 2 & 1)) * CHUNK_BYTES)


@cute.jit
def finish_rows(
    config: Constexpr[DenseConfig],
    case: Constexpr[int],
    acc: cute.Tensor,
    finish: Finish,
    sizes: Sizes,
    tile: WorkTile,
    warp: Int32,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    buffer = memory.shared_base() + config.staging_offset + warp * config.staging_bytes_per_warp
    whole, largest = output.global_scale(finish.target), Float32(0)
    for quarter in cutlass.range(_QUARTERS, unroll=1 if case == cases.ANY else _QUARTERS):
        cute.arch.sync_warp()  # with the readers of the lines before
        for candidate in cutlass.range_constexpr(_QUARTERS):
            if quarter == candidate:
                leave_lines(acc, buffer, candidate)
        cute.arch.sync_warp()
        row = tile.m + warp * config.warp_rows + (quarter & 1) * config.warp_lines
        batch = Lines(buffer, tile.n + (quarter >> 1) * TILE_WEIGHTS, row, sizes.m, Int32(1), Int32(4))
        largest = amax.of([largest, lines.store(config.warp_lines, batch, Int32(0), finish, whole, sizes)])
    return largest


def leave_lines(acc: cute.Tensor, buffer: Int32, quarter: int) -> None:
    """Four rows are stored at a time. They take every other line, and so meet all the banks."""
    row, first_column = wgmma.first_of_thread()
    start = buffer + (2 * (row & 3) + (row >> 2)) * SUMS_PITCH + 4 * first_column
    for index in range(0, cute.size(acc), 2):
        lower, column = wgmma.offset(index)
        if quarter == lower // 8 + 2 * (column // TILE_WEIGHTS):
            words = [acc[index + later].bitcast(Uint32) for later in (0, 1)]
            memory.store("shared", start + 4 * (column % TILE_WEIGHTS), words, 8)
