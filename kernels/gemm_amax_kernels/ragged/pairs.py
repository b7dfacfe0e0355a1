"""The common epilogues of the wide main loops, done in registers. `epilogue` takes all others.

For each of its tokens a thread has two neighbouring columns, which under a gate give one value. A
warpgroup's 32 quads make a line of them in shared memory, and from there:

    a bfloat16 C    two boxes of lines take turns. TMA stores one while the other is filled.
    an MXFP8 C      a line of float32 is one block, which one thread scales and stores.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.common import amax, convert, memory, ptx, staging, tma
from gemm_amax_kernels.common.arguments import Affine, Bytes, Sizes, Strides
from gemm_amax_kernels.common.formats import BF16, E4M3, F32, ceil_div
from gemm_amax_kernels.common.memory import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.ragged import activation as activations
from gemm_amax_kernels.ragged import cases, epilogue, runs
from gemm_amax_kernels.ragged.cases import Case
from gemm_amax_kernels.ragged.config import FinishingConfig, Pitches, Target
from gemm_amax_kernels.ragged.output import Finish, Spot
from gemm_amax_kernels.ragged.schedule import Tile
from gemm_amax_kernels.sm90 import wgmma
from gemm_amax_kernels.sm90.wide import layout
from gemm_amax_kernels.sm90.wide.epilogue import sync_warpgroup, thread_tokens

_AT_ONCE = 32  # lines, where they make no box
_QUADS = wgmma.ROWS // 2  # of a warpgroup


class Share(NamedTuple):
    """What a thread has of one token's line. `token` counts from the thread's first."""

    token: int
    values: list[Float32]
    words: list[Uint32]


def _share_bytes(case: Case) -> int:
    return (F32 if case.has_scales else case.output).bits // 4 >> case.is_gated


def describe(config: FinishingConfig, target: Target, sizes: Sizes) -> list[TensorMap]:
    """C as bfloat16, without and with a gate. If its lines are not whole chunks, neither is used.

    TMA drops what lies past the end of a matrix. So matrix i is the tile's worth of lines before line i.
    """
    line = Bytes(ceil_div(target.line, CHUNK_BYTES) * CHUNK_BYTES)
    start, extents = target.c - config.tile_tokens * line, (line, config.tile_tokens, Int64(sizes.m) + 1)
    return [
        tma.describe(start, extents, Strides(line, line), config.box_lines, LINE_BYTES >> gated)
        for gated in (0, 1)
    ]


@cute.jit
def finish_tile(
    config: Constexpr[FinishingConfig],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: Tile,
    sizes: Sizes,
    pitches: Pitches,
    among: Constexpr[tuple] = cases.ALL,
) -> None:
    rows = layout.thread_rows()
    fetched = epilogue.fetch(acc, finish.terms, tile, rows, sizes, pitches)
    epilogue.scale(config, acc, fetched, _with_one_branch_less(config, finish.terms), tile)
    found, count, largest = cases.find(finish, among), epilogue.count_lines(acc, tile), Float32(0)
    for index in cutlass.range_constexpr(len(among)):
        case, fixed = cases.COMMON[among[index]], cases.fix(finish, among[index])
        if found == among[index]:
            store = _store_blocks if case.has_scales else _store_plain
            largest = store(config, case, acc, fixed, c_maps, tile, count, sizes)
    if found == cases.ANY:
        largest = epilogue.store_batches(config, cases.ANY, acc, rows, finish, tile, count, sizes, Int32(1))
    amax.publish_prepared(largest, finish.target.amax)


def _with_one_branch_less(config: FinishingConfig, terms: Affine) -> Affine:
    """Folded tokens always have scales. And scales of one can carry a gain, which takes fewer registers."""
    has_scales = config.operand == E4M3 or (config.gain and config.is_short_of_registers)
    return terms._replace(a_rows=Int64(1)) if has_scales else terms


def _shares(case: Case, acc: cute.Tensor, finish: Finish, first: int, lines: int = _AT_ONCE) -> list[Share]:
    tokens = [each for each in thread_tokens(acc) if first <= each[0] < first + lines]
    if case.output == BF16 and not case.is_gated:  # packed first, a pair is put in order by one instruction
        in_order = cutlass.select_(layout.is_swapped(), Int32(0x1032), Int32(0x3210))
        pairs = [(token, [acc[index] for index in indices]) for token, *indices in tokens]
        return [
            Share(token, pair, [convert.permute(convert.narrow(pair, BF16)[0], 0, in_order)])
            for token, pair in pairs
        ]
    values = [
        cutlass.select_(layout.is_swapped(), acc[one], acc[other])
        for _, upper, lower in tokens
        for one, other in ((lower, upper), (upper, lower))
    ]
    if case.is_gated:
        groups = [[value] for value in activations.gate(values, finish.activation)]
    else:
        groups = [values[start : start + 2] for start in range(0, len(values), 2)]
    number = F32 if case.has_scales else case.output
    return [
        Share(token, group, convert.narrow(group if number == F32 else [*group, Float32(0)], number))
        for (token, _, _), group in zip(tokens, groups, strict=True)
    ]


def _buffer_bytes(config: FinishingConfig) -> int:
    return config.staging_bytes // 2 & -SWIZZLE_BYTES


def _buffer(config: FinishingConfig) -> Int32:
    return layout.staging(config) + (cute.arch.thread_idx()[0] >> 7) * _buffer_bytes(config)


def _first_column(tile: Tile) -> Int32:
    """The warpgroup's, before any gate."""
    return tile.first_column + (cute.arch.thread_idx()[0] >> 7) * wgmma.ROWS


def _leave(config: FinishingConfig, case: Case, shares: list[Share], first_line: int) -> None:
    size, first = _share_bytes(case), wgmma.first_of_thread()[1]
    byte, line_bytes = (cute.arch.thread_idx()[0] >> 2) % _QUADS * size, _QUADS * size
    starts = [_buffer(config) + memory.swizzled(first + odd, byte, line_bytes) for odd in (0, 1)]
    for token, _, words in shares:
        memory.store("shared", starts[token % 2] + ((token & -2) - first_line) * line_bytes, words, size)


@cute.jit
def _store_plain(
    config: Constexpr[FinishingConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: Tile,
    count: Int32,
    sizes: Sizes,
) -> Float32:
    """Returns the largest magnitude that the thread stored."""
    start, column = _first_column(tile), tile.first_column + layout.first_weight()
    has_column, largest = (column >= 0) & (column < sizes.n), Float32(0)
    tokens_left = cutlass.select_(has_column, count - wgmma.first_of_thread()[1], Int32(0))
    if (start > -wgmma.ROWS) & (start < sizes.n):
        if cutlass.const_expr(case.output != BF16):
            largest = _store_directly(config, case, acc, finish, tile, count, tokens_left)
        elif (start >= 0) & (finish.target.line & (CHUNK_BYTES - 1) == 0):
            largest = _store_boxes(config, case, acc, finish, c_maps, tile, count, tokens_left)
        else:
            largest = _store_directly(config, case, acc, finish, tile, count, tokens_left)
    return largest


@cute.jit
def _store_boxes(
    config: Constexpr[FinishingConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: Tile,
    count: Int32,
    tokens_left: Int32,
) -> Float32:
    lines, largest = cutlass.const_expr(config.box_lines), Float32(0)
    staging.drain()
    sync_warpgroup()
    for first in cutlass.range_constexpr(0, config.tile_tokens, lines):
        if first < count:
            shares = _shares(case, acc, finish, first, lines)
            _leave(config, case, shares, first - first % (2 * lines))
            _send(config, case, c_maps[case.is_gated], tile, count, first)
            if finish.target.amax != 0:
                if first + lines <= count:
                    largest = amax.of([largest, _largest(shares)])
                else:
                    largest = amax.of([largest, _largest(shares, tokens_left)])
    return cutlass.select_(tokens_left > 0, largest, Float32(0))


def _send(
    config: FinishingConfig, case: Case, c_map: TensorMap, tile: Tile, count: Int32, first: int
) -> None:
    """The box from the tile's line `first` on. After it, the other box is free."""
    lines, size = config.box_lines, _share_bytes(case)
    if 0 < first < config.tile_tokens - lines:
        staging.drain()
    ptx.emit("fence.proxy.async.shared::cta;")
    sync_warpgroup()
    at = ((_first_column(tile) >> 1) * size, config.tile_tokens - count + first, tile.first_line + count)
    box = _buffer(config) + first % (2 * lines) * _QUADS * size
    tma.store(c_map, at, box, when=cute.arch.thread_idx()[0] & 127 == 0)


def _largest(shares: list[Share], tokens_left: Int32 | None = None) -> Float32:
    if tokens_left is None:
        return amax.of([value for share in shares for value in share.values])
    return amax.of(
        [cutlass.select_(token < tokens_left, amax.of(values), Float32(0)) for token, values, _ in shares]
    )


@cute.jit
def _store_directly(
    config: Constexpr[FinishingConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    tile: Tile,
    count: Int32,
    tokens_left: Int32,
) -> Float32:
    line, pair = finish.target.line, (tile.first_column + layout.first_weight()) >> 1
    own = finish.target.c + Int64(tile.first_line + wgmma.first_of_thread()[1]) * line
    own, largest = own + Int64(pair) * _share_bytes(case), Float32(0)
    for first in cutlass.range_constexpr(0, config.tile_tokens, _AT_ONCE):
        if first < count:
            largest = amax.of(
                [largest, _store(case, _shares(case, acc, finish, first), own, line, tokens_left)]
            )
    return largest


def _store(case: Case, shares: list[Share], own: Int64, line: Int64, tokens_left: Int32) -> Float32:
    for token, _, words in shares:
        memory.store("global", own + token * line, words, _share_bytes(case), when=token < tokens_left)
    return _largest(shares, tokens_left)


@cute.jit
def _store_blocks(
    config: Constexpr[FinishingConfig],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    c_maps: tuple,
    tile: Tile,
    count: Int32,
    sizes: Sizes,
) -> Float32:
    """N is a multiple of a warpgroup's columns."""
    thread, start, largest = cute.arch.thread_idx()[0] & 127, _first_column(tile), Float32(0)
    for first in cutlass.range_constexpr(0, config.tile_tokens, 128):
        if (first < count) & (start >= 0) & (start < sizes.n):
            sync_warpgroup()  # with the readers of the lines before
            for line in cutlass.range_constexpr(first, min(first + 128, config.tile_tokens), _AT_ONCE):
                _leave(config, case, _shares(case, acc, finish, line), first)
            sync_warpgroup()
            if first + (thread & -32) < count:
                spot = Spot(tile.first_line + first + thread, start >> 1, first + thread < count)
                largest = amax.of(
                    [largest, runs.store(_read_line(config, thread), finish, Float32(1), spot, sizes)]
                )
    return largest


def _read_line(config: FinishingConfig, line: Int32) -> list[Float32]:
    addresses = [_buffer(config) + memory.swizzled(line, byte) for byte in range(0, LINE_BYTES, CHUNK_BYTES)]
    return convert.widen(
        [word for each in addresses for word in memory.load("shared", each, CHUNK_BYTES)], F32
    )
