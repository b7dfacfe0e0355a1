"""The main loop for large groups on `mma.sync`: a warp has 16 rows in each of several tiles of weights.

Unlike wgmma, `mma.sync` has every warp read the tokens into registers for itself. That is 256 bytes for an
MMA that an SM could issue in under a cycle, and shared memory gives 128 a cycle. Here each read serves an MMA
for each tile.
"""

import itertools
from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import ptx, warp_mma
from gemm_amax_kernels.config.arguments import Finish, Sizes
from gemm_amax_kernels.config.narrow import TILE_K, NarrowConfig
from gemm_amax_kernels.config.schedulers import GroupedWork
from gemm_amax_kernels.epilogue import amax, transposed
from gemm_amax_kernels.formats.interface import Decoding, Fragment
from gemm_amax_kernels.formats.table import format_of
from gemm_amax_kernels.mainloop.narrow import exact, layout
from gemm_amax_kernels.scheduler.grouped import notes

Reader = Callable[[int], list[Uint32]]  # a lane's pairs of some 8 tokens
_TOKENS_AT_ONCE = 32  # A group's last tile skips those that it lacks.


@cute.jit
def compute_tiles(
    config: Constexpr[NarrowConfig], finish: Finish, sizes: Sizes, work: GroupedWork, warp: Int32
) -> None:
    first_state, index, largest = Int32(0), Int32(0), Float32(0)
    accs = [exact.accumulators(config) for _ in range(config.weight_tiles)]
    offsets = exact.find_offsets(config, warp)
    while notes.has_tile(config, index):
        tile = notes.read(config, index)
        k_tiles, count = cute.arch.make_warp_uniform(tile.k_tiles), transposed.count_lines(accs[0], tile)
        own = exact.in_tile(config, offsets, tile, sizes)
        for each in cutlass.range_constexpr(config.weight_tiles):
            warp_mma.clear(accs[each])
        for k_tile in cutlass.range(k_tiles, unroll=1):
            _multiply_k_tile(config, accs, first_state + k_tile, sizes.k - k_tile * TILE_K, own, count)
        tile = notes.take(config, index)  # again, because the main loop has no registers to keep it in
        rows = exact.thread_rows(config, ptx.afresh(warp))
        for nth in cutlass.range(config.weight_tiles, unroll=1):  # so that the epilogue's code exists once
            part = layout.nth_tile(tile, nth)
            fetched = transposed.fetch(accs[0], finish.terms, part, rows, sizes, work.pitches)
            top = transposed.finish_tile(
                config, accs[0], rows, fetched, _with_scales(config, finish), part, sizes
            )
            largest = amax.of([largest, top])
            _move_up(accs)
        first_state, index = first_state + k_tiles, index + 1
    if index > 0:
        amax.publish_prepared(largest, finish.target.amax)


def _with_scales(config: NarrowConfig, finish: Finish) -> Finish:
    """The tokens' scales of one carry a gain, which would otherwise multiply the sums as a vector."""
    return finish._replace(terms=finish.terms._replace(a_rows=Int64(1))) if config.gain else finish


def _move_up(accs: list[cute.Tensor]) -> None:
    for (acc, following), index in itertools.product(itertools.pairwise(accs), range(cute.size(accs[0]))):
        acc[index] = following[index]


def _multiply_k_tile(
    config: NarrowConfig, accs: list[cute.Tensor], state: Int32, k_left: Int32, offsets: tuple, count: Int32
) -> None:
    format, pipeline = format_of(config.weights), layout.pipeline(config)
    pipeline.wait_full(state)
    stages = [layout.stage(config, state, nth) for nth in range(config.weight_tiles)]
    loaded = [format.read(stage.weights, stage.scales, k_left, offsets[0]) for stage in stages]
    halves = zip(*(format.decode(each, config.operand, Decoding.IN_HALVES) for each in loaded), strict=True)
    for line, fragments in enumerate(halves):
        _multiply_line(
            config, accs, list(fragments), warp_mma.reader(layout.token_line(config, state, line)), count
        )
    warp_mma.wait(0)
    pipeline.release(state)


@cute.jit
def _multiply_line(
    config: Constexpr[NarrowConfig],
    accs: list,
    fragments: list[Fragment],
    tokens: Constexpr[Reader],
    count: Int32,
) -> None:
    for first in cutlass.range_constexpr(0, config.tile_tokens, _TOKENS_AT_ONCE):
        if first < count:
            _multiply_some(config, accs, fragments, tokens, first)


def _multiply_some(
    config: NarrowConfig, accs: list[cute.Tensor], fragments: list[Fragment], tokens: Reader, first: int
) -> None:
    for eight in range(first // 8, (first + _TOKENS_AT_ONCE) // 8):
        pairs = tokens(eight)
        for acc, rows in zip(accs, fragments, strict=True):
            warp_mma.add(config.operand, acc, eight, rows, pairs)
