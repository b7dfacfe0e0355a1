"""Finishing C in registers, where a thread has two neighbouring columns. Under a gate they give one value."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, wgmma
from gemm_amax_kernels.config.arguments import Finish, Sizes
from gemm_amax_kernels.config.formats import BF16, F32
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.epilogue import activation as activations
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.epilogue.cases import Case
from gemm_amax_kernels.epilogue.wide import thread_tokens
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Config = NarrowConfig | WideConfig
LINES_AT_ONCE = 32


class Share(NamedTuple):
    """What a thread has of one token's line. `token` counts from the thread's first."""

    token: int
    values: list[Float32]
    words: list[Uint32]


def size(case: Case) -> int:
    return (F32 if case.has_scales else case.output).bits // 4 >> case.is_gated


def of_lines(
    config: Config, case: Case, acc: cute.Tensor, finish: Finish, first: int, lines: int
) -> list[Share]:
    tokens = [each for each in thread_tokens(acc) if first <= each[0] < first + lines]
    if case.output == BF16 and not case.is_gated:  # packed first, a pair is put in order by one instruction
        in_order = ptx.select(layout.is_swapped(config), Int32(0x1032), Int32(0x3210))
        pairs = [(token, [acc[index] for index in indices]) for token, *indices in tokens]
        return [
            Share(token, pair, [convert.permute(convert.narrow(pair, BF16)[0], 0, in_order)])
            for token, pair in pairs
        ]
    values = [
        ptx.select(layout.is_swapped(config), acc[one], acc[other])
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


def largest(shares: list[Share], tokens_left: Int32 | None = None) -> Float32:
    if tokens_left is None:
        return amax.of([value for share in shares for value in share.values])
    return amax.of(
        [ptx.select(token < tokens_left, amax.of(values), Float32(0)) for token, values, _ in shares]
    )


def count_tokens(config: Config, tile: WorkTile, count: Int32, sizes: Sizes) -> Int32:
    """Of the tile's `count` lines, those from the thread's first on. None, if C lacks its columns."""
    column = tile.column + layout.first_weight(config)
    return ptx.select((column >= 0) & (column < sizes.n), count - wgmma.first_of_thread()[1], Int32(0))


@cute.jit
def store_directly(
    config: Constexpr[Config],
    case: Constexpr[Case],
    acc: cute.Tensor,
    finish: Finish,
    tile: WorkTile,
    count: Int32,
    tokens_left: Int32,
) -> Float32:
    """A plain C. Returns the largest magnitude that the thread stored."""
    line, pair = finish.target.strides.line, (tile.column + layout.first_weight(config)) >> 1
    own = finish.target.c + Int64(tile.m + wgmma.first_of_thread()[1]) * line
    own, top = own + Int64(pair) * size(case), Float32(0)
    for first in cutlass.range_constexpr(0, 2 * cute.size(acc), LINES_AT_ONCE):
        if first < count:
            top = amax.of(
                [
                    top,
                    _store(
                        case,
                        of_lines(config, case, acc, finish, first, LINES_AT_ONCE),
                        own,
                        line,
                        tokens_left,
                    ),
                ]
            )
    return top


def _store(case: Case, shares: list[Share], own: Int64, line: Int64, tokens_left: Int32) -> Float32:
    for token, _, words in shares:
        memory.store("global", own + token * line, words, size(case), when=token < tokens_left)
    return largest(shares, tokens_left)
