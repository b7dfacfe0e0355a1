"""The dense kernel's epilogue with activations, gates and block-scaled outputs.

It computes C and not Cᵀ, so a warp has whole lines, and finishes them without waiting for any other.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Finish, Sizes, Target
from gemm_amax_kernels.config.dense import BF16_BYTES, DenseConfig
from gemm_amax_kernels.config.formats import BF16, F32
from gemm_amax_kernels.config.narrow import SUMS_PITCH, TILE_WEIGHTS
from gemm_amax_kernels.epilogue import activation as activations
from gemm_amax_kernels.epilogue import amax, cases, dense, lines, output, runs, staging
from gemm_amax_kernels.epilogue.lines import Lines
from gemm_amax_kernels.epilogue.output import Spot
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_CHUNKS = LINE_BYTES // CHUNK_BYTES
_PLAIN = cases.COMMON.index(cases.Case("", False, BF16))


def store(
    config: DenseConfig, acc: cute.Tensor, finish: Finish, c_map: TensorMap | None, *others: Any
) -> Float32:
    """`store_tile`, or that of the plain epilogue if the kernel has no other."""
    if config.is_fused:
        return store_tile(config, acc, finish, c_map, *others)
    return dense.store_tile(config, acc, c_map, *others)


@cute.jit
def store_tile(
    config: Constexpr[DenseConfig],
    acc: cute.Tensor,
    finish: Finish,
    c_map: TensorMap | None,
    sizes: Sizes,
    tile: WorkTile,
    warp: Int32,
    largest: Float32,
) -> Float32:
    """Store this warp's rows, and return `largest` with them included."""
    among = cutlass.const_expr(_cases(config))
    found = cases.find(finish, among)
    if cutlass.const_expr(config.is_grouped):
        first_row, is_plain = tile.m + warp * config.warp_rows, cases.find(finish, (_PLAIN,)) == _PLAIN
        if first_row >= tile.m_end:
            found = Int32(-1)
        elif is_plain & _fits_boxes(config, finish.target, tile, first_row):
            largest, found = dense.store_tile(config, acc, c_map, sizes, tile, warp, largest), Int32(-1)
        elif is_plain:
            top = _store_directly(acc, finish.target, sizes, tile, first_row)
            largest, found = amax.of([largest, top]), Int32(-1)
        else:
            staging.drain()
    for index in cutlass.range_constexpr(len(among) + 1):
        case = (*among, cases.ANY)[index]
        if found == case:
            finishing = finish_blocks if _has_four_blocks(config, case) else finish_rows
            top = finishing(config, case, acc, cases.fix(finish, case), sizes, tile, warp)
            largest = amax.of([largest, top])
    return largest


def _cases(config: DenseConfig) -> tuple[int, ...]:
    """An MXFP8 C is common only from MX operands."""
    is_from_mx = config.mainloop != "scaled"
    return tuple(each for each in cases.OF_ONE_MATRIX if is_from_mx or not cases.has_scales(each))


def _has_four_blocks(config: DenseConfig, case: int) -> bool:
    """Of a gated and quantized C, in a row of the tile."""
    return cases.has_scales(case) and config.tile_n == 2 * 4 * runs.LENGTH


def _fits_boxes(config: DenseConfig, target: Target, tile: WorkTile, first_row: Int32) -> Boolean:
    """Whether TMA can store the warp's part, and no row of the next group with it."""
    is_whole = (first_row + config.warp_rows <= tile.m_end) & (tile.column >= 0)
    return is_whole & (target.strides.line & (CHUNK_BYTES - 1) == 0)


def _store_directly(
    acc: cute.Tensor, target: Target, sizes: Sizes, tile: WorkTile, first_row: Int32
) -> Float32:
    """A plain bfloat16 C at a group's edge. The general code would hold up the CTA for some microseconds."""
    down, across = wgmma.first_of_thread()
    row, column, tops = first_row + down, tile.column + across, []
    start = target.c + Int64(row) * target.strides.line + Int64(column) * BF16_BYTES
    for index in range(0, cute.size(acc), 2):
        (lower, later), pair = wgmma.offset(index), [acc[index], acc[index + 1]]
        is_inside = (row + lower < tile.m_end) & (Uint32(column + later) < Uint32(sizes.n))
        address = start + lower * target.strides.line + later * BF16_BYTES
        memory.store("global", address, convert.narrow(pair, BF16), 2 * BF16_BYTES, when=is_inside)
        tops.append(ptx.select(is_inside, amax.of(pair), Float32(0)))
    return amax.of(tops)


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
    batches = cutlass.const_expr(config.warp_rows // config.warp_lines * config.tile_n // TILE_WEIGHTS)
    for index in cutlass.range(batches, unroll=1 if case == cases.ANY else batches):
        cute.arch.sync_warp()  # with the readers of the lines before
        for candidate in cutlass.range_constexpr(batches):
            if index == candidate:
                leave_lines(config, acc, buffer, candidate)
        cute.arch.sync_warp()
        down, across = _corner(config, index)
        row, to_odd = tile.m + warp * config.warp_rows + down, Int32(config.warp_lines // 2)
        batch = Lines(buffer, tile.column + across, row, tile.m_end, Int32(1), to_odd)
        largest = amax.of([largest, lines.store(config.warp_lines, batch, Int32(0), finish, whole, sizes)])
    return largest


def _corner(config: DenseConfig, batch: Int32 | int) -> tuple[Int32, Int32]:
    """The first row and column of a batch of lines, in the warp's part of the tile. They go down first."""
    down = config.warp_rows // config.warp_lines
    return (batch & down - 1) * config.warp_lines, (batch >> down.bit_length() - 1) * TILE_WEIGHTS


def leave_lines(config: DenseConfig, acc: cute.Tensor, buffer: Int32, batch: int) -> None:
    """The first half of the rows take every other line. So four of eight, stored at once, meet all banks."""
    (row, first_column), (down, across) = wgmma.first_of_thread(), _corner(config, batch)
    half, is_own = config.warp_lines // 2, None
    if config.warp_lines < 8:
        row, is_own = row & config.warp_lines - 1, (row & -config.warp_lines) == down % 8
    start = buffer + (2 * (row & half - 1) + (row >> half.bit_length() - 1)) * SUMS_PITCH + 4 * first_column
    for index in range(0, cute.size(acc), 2):
        lower, column = wgmma.offset(index)
        if lower == down & 8 and across <= column < across + TILE_WEIGHTS:
            words = [acc[index + later].bitcast(Uint32) for later in (0, 1)]
            memory.store("shared", start + 4 * (column - across), words, 8, when=is_own)
