"""The grouped kernel's consumer warps on the FP8 tensor cores, with half the instructions of the exact loop.

A warp waits for its own MMAs, since its scheduler has three others to run. Their time adds to that of the
folding, so the loop is there in several widths, and a tile takes the least that holds its tokens.

A thread has the same two weights as in the wide kernel, so a plain C leaves straight from its registers. Each
width has its own copy of that code, since on a short tile, branching round unused parts takes long.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32

from gemm_amax_kernels.arch import wgmma
from gemm_amax_kernels.config.arguments import Finish, Sizes
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.schedulers import GroupedWork
from gemm_amax_kernels.epilogue import amax, cases, shares
from gemm_amax_kernels.epilogue import transposed as epilogue
from gemm_amax_kernels.epilogue.wide import Fetched
from gemm_amax_kernels.mainloop import fp8_k_tile
from gemm_amax_kernels.mainloop.fp8_k_tile import Places
from gemm_amax_kernels.mainloop.narrow import consumer_groups, layout
from gemm_amax_kernels.mainloop.wide.layout import thread_rows
from gemm_amax_kernels.scheduler.grouped import notes
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_TOKENS_AT_ONCE = 48  # Registers hold a k-tile's sums for so many. Wider tiles go in equal parts.
_DIRECT_CASES = sum(not case.has_scales for case in cases.COMMON)  # which come first
_OTHER_CASES = (*cases.OF_GROUPS[_DIRECT_CASES:], cases.ANY)


class _Task(NamedTuple):
    """What a consumer knows of a tile through the main loop. The rest it reads again from note `index`."""

    index: Int32
    consumer_group: Int32
    first_state: Int32
    end_state: Int32
    count: Int32  # of tokens


@cute.jit
def compute_tiles(
    config: Constexpr[NarrowConfig], finish: Finish, sizes: Sizes, work: GroupedWork, warp: Int32
) -> None:
    first_state, index, consumer_group, largest = (
        Int32(0),
        Int32(0),
        consumer_groups.of_warp(config, warp),
        Float32(0),
    )
    acc = wgmma.accumulators(config.tile_tokens)
    places = fp8_k_tile.find_places(config, layout.stage(config, Int32(0)), tokens_offset=0)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        k_tiles, count = cute.arch.make_warp_uniform(tile.k_tiles), epilogue.count_lines(acc, tile)
        fetched = epilogue.fetch(acc, finish.terms, tile, thread_rows(config), sizes, work.pitches)
        task = _Task(
            index,
            consumer_group,
            *consumer_groups.states(config, consumer_group, first_state, k_tiles),
            count,
        )
        top = _compute(config, 0, acc, task, places, fetched, finish, sizes)
        tile = notes.take(config, index)
        for nth in cutlass.range_constexpr(len(_OTHER_CASES)):
            number = _OTHER_CASES[nth]
            if (consumer_group == 0) & (_find_case(finish) == number):
                fixed, rows = cases.fix(finish, number), thread_rows(config)
                top = epilogue.store_batches(config, number, acc, rows, fixed, tile, count, sizes)
        first_state, index, largest = first_state + k_tiles, index + 1, amax.of([largest, top])
    if (consumer_group == 0) & (index > 0):
        amax.publish_prepared(largest, finish.target.amax)


@cute.jit
def _compute(
    config: Constexpr[NarrowConfig],
    choice: Constexpr[int],
    acc: cute.Tensor,
    task: _Task,
    places: Places,
    fetched: Fetched,
    finish: Finish,
    sizes: Sizes,
) -> Float32:
    """In the width at `choice`, or a later one. Returns the largest magnitude that the thread stored."""
    width, top = cutlass.const_expr(config.widths[choice]), Float32(0)
    if task.count <= width or width == config.tile_tokens:
        sums = wgmma.accumulators(width)
        sums.fill(0.0)
        for state in cutlass.range(task.first_state, task.end_state, config.consumer_groups, unroll=1):
            _multiply_k_tile(config, sums, state, places)
        consumer_groups.join(config, sums, task.consumer_group, task.count)
        if task.consumer_group == 0:
            tile = notes.read(config, task.index)
            epilogue.scale(config, sums, fetched, finish.terms, tile)
            top = _store(config, 0, sums, finish, tile, task.count, sizes)
        wgmma.extend(sums, acc)
    elif cutlass.const_expr(width < config.tile_tokens):
        top = _compute(config, choice + 1, acc, task, places, fetched, finish, sizes)
    return top


def _find_case(finish: Finish) -> Int32:
    """Through a shuffle, or each comparison with it would be made early, and keep a register."""
    return cute.arch.make_warp_uniform(cases.find(finish))


def _multiply_k_tile(config: NarrowConfig, acc: cute.Tensor, state: Int32, places: Places) -> None:
    width = 2 * cute.size(acc)
    codes, blocks = (
        fp8_k_tile.await_codes(config, places, state),
        fp8_k_tile.read_blocks(config, places, state),
    )
    folders, scales = fp8_k_tile.plan(config, places, codes)
    rows, part = fp8_k_tile.fold(config, blocks, folders), width // ceil_div(width, _TOKENS_AT_ONCE)
    for token in range(0, width, part):
        partial = wgmma.accumulators(part)
        fp8_k_tile.start(config, places, partial, rows, state, token)
        wgmma.wait(0)
        if token + part == width:
            fp8_k_tile.pipeline(config, places).release(state)
        fp8_k_tile.add(acc, token, partial, scales)


@cute.jit
def _store(
    config: Constexpr[NarrowConfig],
    number: Constexpr[int],
    acc: cute.Tensor,
    finish: Finish,
    tile: WorkTile,
    count: Int32,
    sizes: Sizes,
) -> Float32:
    """If C is of case `number`, or of a later direct one."""
    top = Float32(0)
    if _find_case(finish) == number:
        fixed, left = cases.fix(finish, number), shares.count_tokens(config, tile, count, sizes)
        top = shares.store_directly(config, cases.COMMON[number], acc, fixed, tile, count, left)
    elif cutlass.const_expr(number + 1 < _DIRECT_CASES):
        top = _store(config, number + 1, acc, finish, tile, count, sizes)
    return top
