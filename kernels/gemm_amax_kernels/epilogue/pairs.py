"""The common epilogues of the wide main loops, done in registers. `transposed` takes all others.

A warpgroup's 32 quads make a line of their `shares` in shared memory, and from there:

    a bfloat16 C    two boxes of lines take turns. TMA stores one while the other is filled.
    an MXFP8 C      a line of float32 is one block, which one thread scales.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from gemm_amax_kernels.arch import convert, memory, ptx, tma, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Affine, Bytes, Finish, Sizes, Strides, Target
from gemm_amax_kernels.config.formats import BF16, F32, ceil_div
from gemm_amax_kernels.config.schedulers import Pitches
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.epilogue import amax, cases, runs, shares, staging
from gemm_amax_kernels.epilogue import transposed as epilogue
from gemm_amax_kernels.epilogue.cases import Case
from gemm_amax_kernels.epilogue.output import Spot
from gemm_amax_kernels.epilogue.shares import Share
from gemm_amax_kernels.epilogue.wide import Fetched, apply_terms, sync_warpgroup
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_QUADS = wgmma.ROWS // 2  # of a warpgroup


def describe(config: WideConfig, target: Target, sizes: Sizes) -> list[TensorMap | None]:
    """C as bfloat16, without and with a gate. If its lines are not whole chunks, neither is used.

    TMA drops what lies past the end of a matrix. So matrix i is the tile's worth of lines before line i.
    """
    line = Bytes(ceil_div(target.strides.line, CHUNK_BYTES) * CHUNK_BYTES)
    start, extents = target.c - config.tile_tokens * line, (line, config.tile_tokens, Int64(sizes.m) + 1)
    return [
        tma.describe(start, extents, Strides(line, line), config.box_lines, LINE_BYTES >> gated)
        for gated in (0, 1)
    ]


def prefetch(config: WideConfig, terms: Affine, sizes: Sizes, tile: WorkTile) -> None:
    """No registers are left to hold the terms while partial sums are added."""


def store(
    config: WideConfig,
    acc: cute.Tensor,
    fetched: Fetched | None,
    finish: Finish,
    c_maps: tuple,
    tile: WorkTile,
    sizes: Sizes,
) -> None:
    """Under stream-K. Folded tokens always have scales, and scales of one carry a gain in fewer registers."""
    fetched = epilogue.fetch(acc, finish.terms, tile, layout.thread_rows(config), sizes, Pitches())
    terms = finish.terms._replace(a_rows=Int64(1)) if config.is_fast or config.gain else finish.terms
    apply_terms(config, acc, terms, fetched)
    store_tile(config, acc, finish, c_maps, tile, sizes, cases.OF_ONE_MATRIX)


@cute.jit
def store_tile(
    config: Constexpr[WideConfig],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: WorkTile,
    sizes: Sizes,
    among: Constexpr[tuple] = cases.OF_GROUPS,
) -> None:
    """The terms have been applied."""
    rows = layout.thread_rows(config)
    found, count, largest = cases.find(finish, among), epilogue.count_lines(acc, tile), Float32(0)
    for index in cutlass.range_constexpr(len(among)):
        case, fixed = cases.COMMON[among[index]], cases.fix(finish, among[index])
        if found == among[index]:
            storing = _store_blocks if case.has_scales else _store_plain
            largest = storing(config, case, acc, fixed, c_maps, tile, count, sizes)
    if found == cases.ANY:
        largest = epilogue.store_batches(config, cases.ANY, acc, rows, finish, tile, count, sizes)
    amax.publish_prepared(largest, finish.target.amax)


def _buffer_bytes(config: WideConfig) -> int:
    return config.staging_bytes // 2 & -SWIZZLE_BYTES


def _buffer(config: WideConfig) -> Int32:
    return layout.staging(config) + (cute.arch.thread_idx()[0] >> 7) * _buffer_bytes(config)


def _first_column(tile: WorkTile) -> Int32:
    """The warpgroup's, before any gate."""
    return tile.column + (cute.arch.thread_idx()[0] >> 7) * wgmma.ROWS


def has_columns(tile: WorkTile, sizes: Sizes) -> Boolean:
    """Whether any of the warpgroup's weights are the expert's."""
    return (_first_column(tile) > -wgmma.ROWS) & (_first_column(tile) < sizes.n)


def _leave(config: WideConfig, case: Case, own: list[Share], first_line: int) -> None:
    size, first = shares.size(case), wgmma.first_of_thread()[1]
    byte, line_bytes = layout.own_pair(config) * size, _QUADS * size
    starts = [_buffer(config) + memory.swizzled(first + odd, byte, line_bytes) for odd in (0, 1)]
    for token, _, words in own:
        memory.store("shared", starts[token % 2] + ((token & -2) - first_line) * line_bytes, words, size)


@cute.jit
def _store_plain(
    config: Constexpr[WideConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: WorkTile,
    count: Int32,
    sizes: Sizes,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    start, tokens_left, largest = (
        _first_column(tile),
        shares.count_tokens(config, tile, count, sizes),
        Float32(0),
    )
    if has_columns(tile, sizes):
        if cutlass.const_expr(case.output != BF16):
            largest = shares.store_directly(config, case, acc, finish, tile, count, tokens_left)
        elif (start >= 0) & (finish.target.strides.line & (CHUNK_BYTES - 1) == 0):
            largest = _store_boxes(config, case, acc, finish, c_maps, tile, count, tokens_left)
        else:
            largest = shares.store_directly(config, case, acc, finish, tile, count, tokens_left)
    return largest


@cute.jit
def _store_boxes(
    config: Constexpr[WideConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: WorkTile,
    count: Int32,
    tokens_left: Int32,
) -> Float32:
    lines, largest = cutlass.const_expr(config.box_lines), Float32(0)
    staging.drain()
    sync_warpgroup()
    for first in cutlass.range_constexpr(0, config.tile_tokens, lines):
        if first < count:
            own = shares.of_lines(config, case, acc, finish, first, lines)
            _leave(config, case, own, first - first % (2 * lines))
            _send(config, case, c_maps[case.is_gated], tile, count, first)
            if finish.target.amax != 0:
                if first + lines <= count:
                    largest = amax.of([largest, shares.largest(own)])
                else:
                    largest = amax.of([largest, shares.largest(own, tokens_left)])
    return ptx.select(tokens_left > 0, largest, Float32(0))


def _send(config: WideConfig, case: Case, c_map: TensorMap, tile: WorkTile, count: Int32, first: int) -> None:
    """The box from the tile's line `first` on. After it, the other box is free."""
    lines, size = config.box_lines, shares.size(case)
    if 0 < first < config.tile_tokens - lines:
        staging.drain()
    ptx.emit("fence.proxy.async.shared::cta;")
    sync_warpgroup()
    at = ((_first_column(tile) >> 1) * size, config.tile_tokens - count + first, tile.m + count)
    box = _buffer(config) + first % (2 * lines) * _QUADS * size
    tma.store(c_map, at, box, when=cute.arch.thread_idx()[0] & 127 == 0)


@cute.jit
def _store_blocks(
    config: Constexpr[WideConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: WorkTile,
    count: Int32,
    sizes: Sizes,
) -> Float32:
    """N is a multiple of a warpgroup's columns.

    Gating waits for the special function units, so a batch of lines is stored while the next is gated.
    """
    start, thread, largest = _first_column(tile), cute.arch.thread_idx()[0] & 127, Float32(0)
    if (start >= 0) & (start < sizes.n):
        sync_warpgroup()  # with the readers of the lines before
        _leave_batch(config, case, acc, finish, 0)
        held, line = _take_line(config, thread), thread
        for first in cutlass.range_constexpr(config.block_lines, config.tile_tokens, config.block_lines):
            if first < count:
                sync_warpgroup()
                _leave_batch(config, case, acc, finish, first)
                largest = amax.of([largest, _store_line(held, line, finish, tile, count, sizes)])
                held, line = _take_line(config, thread), first + thread
        largest = amax.of([largest, _store_line(held, line, finish, tile, count, sizes)])
    return largest


def _leave_batch(config: WideConfig, case: Case, acc: cute.Tensor, finish: Finish, first: int) -> None:
    for some in range(first, min(first + config.block_lines, config.tile_tokens), shares.LINES_AT_ONCE):
        _leave(config, case, shares.of_lines(config, case, acc, finish, some, shares.LINES_AT_ONCE), first)


def _take_line(config: WideConfig, line: Int32) -> list[Float32]:
    """It waits for the whole batch."""
    sync_warpgroup()
    addresses = [_buffer(config) + memory.swizzled(line, byte) for byte in range(0, LINE_BYTES, CHUNK_BYTES)]
    return convert.widen(
        [word for each in addresses for word in memory.load("shared", each, CHUNK_BYTES)], F32
    )


def _store_line(
    run: list[Float32], line: Int32, finish: Finish, tile: WorkTile, count: Int32, sizes: Sizes
) -> Float32:
    spot = Spot(tile.m + line, _first_column(tile) >> 1, line < count)
    return runs.store(run, finish, Float32(1), spot, sizes)
