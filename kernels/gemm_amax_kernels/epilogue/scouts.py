"""Three spare warps of the wide kernel, which read ahead all that a tile needs besides its stages.

    notes ──▶ scouts ──▶ tops: each weight's largest scale byte, for the fast main loop
                     └─▶ terms: each token's scale, and each column's scale and bias, for the epilogue

Each has one place in shared memory. The consumer warps take the tops when a tile starts, and the terms when
it ends. So they never wait for global memory, and keep next to nothing in registers through the main loop.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, convert, memory, wgmma
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.arguments import Affine, Sizes
from gemm_amax_kernels.config.formats import ATOM_BYTES, ATOM_ROWS, F32, TERM_BYTES
from gemm_amax_kernels.config.schedulers import Pitches
from gemm_amax_kernels.config.wide import CONSUMER_WARPS, TILE_WEIGHTS, WideConfig
from gemm_amax_kernels.epilogue import affine, output
from gemm_amax_kernels.epilogue.wide import scale_columns, thread_tokens
from gemm_amax_kernels.formats import folding
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.scheduler.grouped import notes
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_TOPS, _TERMS = range(2)
_ATOMS_AT_ONCE = 3  # what a scout's registers hold


def _pipeline(config: WideConfig, which: int) -> Pipeline:
    return Pipeline(memory.shared_base() + config.messages_offset + which * 2 * barriers.BARRIER_BYTES, 1)


def _column_terms(config: WideConfig, row: Int32) -> Int32:
    return _pipeline(config, _TERMS).end() + row * TERM_BYTES


def _token_scale(config: WideConfig, token: Int32) -> Int32:
    return _column_terms(config, TILE_WEIGHTS) + 4 * token


def _top(config: WideConfig, scout: Int32, row: Int32) -> Int32:
    return _token_scale(config, config.tile_tokens) + scout * TILE_WEIGHTS + row


def init(config: WideConfig) -> None:
    for which in (_TOPS, _TERMS) if config.scouts else ():
        _pipeline(config, which).init(32 * config.scouts, 32 * CONSUMER_WARPS)


@cute.jit
def run(
    config: Constexpr[WideConfig],
    scales: Int64,
    terms: Affine,
    sizes: Sizes,
    pitches: Pitches,
    scout: Int32,
) -> None:
    index = Int32(0)
    while notes.has_tile(config, index):
        if cutlass.const_expr(config.is_fast):
            _leave_tops(config, index, scales, notes.read(config, index), scout)
        _leave_terms(config, index, terms, notes.take(config, index), sizes, pitches, scout)
        index += 1


@cute.jit
def _leave_tops(
    config: Constexpr[WideConfig], index: Int32, scales: Int64, tile: WorkTile, scout: Int32
) -> None:
    """A k-tile has one atom, and the scouts take them in turn. Lane i finds rows i, i + 32, … in one chunk.

    Each round waits for its loads, and the tile for the last round. So all atoms are first called into L2.
    """
    lane, halves = cute.arch.lane_idx(), [Uint32(0)] * (ATOM_ROWS // 32)
    atoms = scales + Int64(tile.n // ATOM_ROWS) * Int64(tile.k_tiles) * ATOM_BYTES
    lines = tile.k_tiles * (ATOM_BYTES // LINE_BYTES)
    for line in cutlass.range(32 * scout + lane, lines, 32 * config.scouts, unroll=1):
        memory.warm(atoms + Int64(line) * LINE_BYTES)
    own = atoms + lane * CHUNK_BYTES
    for first in cutlass.range(scout, tile.k_tiles, config.scouts * _ATOMS_AT_ONCE, unroll=1):
        halves = _raise(config, halves, own + Int64(first) * ATOM_BYTES, tile.k_tiles - first)
    _pipeline(config, _TOPS).wait_empty(index)
    for word in cutlass.range_constexpr(len(halves)):
        top = cutlass.max(halves[word], halves[word] << 16) >> 24
        memory.store("shared", _top(config, scout, lane + 32 * word), [top], 1)
    barriers.arrive(_pipeline(config, _TOPS).full(index))


def _raise(config: WideConfig, halves: list[Uint32], chunk: Int64, atoms_left: Int32) -> list[Uint32]:
    """The high byte of each half decides a comparison of halves, so two of those cover a word."""
    atoms = range(0, config.scouts * _ATOMS_AT_ONCE, config.scouts)
    for words in [memory.load("global", chunk + i * ATOM_BYTES, CHUNK_BYTES, i < atoms_left) for i in atoms]:
        for shift in (0, 8):
            halves = [folding.larger(top, word << shift) for top, word in zip(halves, words, strict=True)]
    return halves


@cute.jit
def _leave_terms(
    config: Constexpr[WideConfig],
    index: Int32,
    terms: Affine,
    tile: WorkTile,
    sizes: Sizes,
    pitches: Pitches,
    scout: Int32,
) -> None:
    """Where there is no such expert, column or token, they are those of the nearest."""
    thread, threads = 32 * scout + cute.arch.lane_idx(), 32 * config.scouts
    _pipeline(config, _TERMS).wait_empty(index)
    for first in cutlass.range_constexpr(0, config.tile_tokens, threads):
        scale = affine.fetch_row_scale(terms.a_rows, tile.m + first + thread, sizes.m, Int32(0))
        words = [(scale * 2.0**config.gain).bitcast(Uint32)]
        memory.store("shared", _token_scale(config, first + thread), words, 4)
    for row in cutlass.range(thread, TILE_WEIGHTS, threads, unroll=1):
        own = output.of_expert(terms, tile.group, sizes.l, pitches)
        column = affine.fetch_terms(own, cutlass.max(tile.column + row, 0), sizes.n, Int32(0))
        memory.store(
            "shared", _column_terms(config, row), [each.bitcast(Uint32) for each in column], TERM_BYTES
        )
    barriers.arrive(_pipeline(config, _TERMS).full(index))


def take_tops(config: WideConfig, index: Int32) -> tuple[Uint32, ...]:
    """Those of a consumer thread's upper and lower row, if the main loop is the fast one."""
    if not config.is_fast:
        return ()
    _pipeline(config, _TOPS).wait_full(index)
    tops = tuple(
        cutlass.max(*[memory.load("shared", _top(config, each, row), 1)[0] for each in range(config.scouts)])
        for row in layout.thread_rows(config)
    )
    barriers.arrive(_pipeline(config, _TOPS).empty(index))
    return tops


@cute.jit
def apply_terms(
    config: Constexpr[WideConfig], index: Int32, acc: cute.Tensor, tops: tuple, terms: Affine
) -> None:
    """With any `tops`. Folded tokens always have scales, and those carry any gain."""
    _pipeline(config, _TERMS).wait_full(index)
    if (terms.a_rows != 0) | (config.is_fast or config.gain != 0):
        _scale_tokens(config, acc)
    if cutlass.const_expr(config.is_fast):
        _scale_columns(config, acc, [folding.scale(top) for top in tops])
    elif terms.active:
        _scale_columns(config, acc, [1.0, 1.0])
    barriers.arrive(_pipeline(config, _TERMS).empty(index))


def drop_terms(config: WideConfig, index: Int32) -> None:
    _pipeline(config, _TERMS).wait_full(index)
    barriers.arrive(_pipeline(config, _TERMS).empty(index))


def _scale_tokens(config: WideConfig, acc: cute.Tensor) -> None:
    first = _token_scale(config, wgmma.first_of_thread()[1])
    for token, *indices in thread_tokens(acc):
        if token % 2 == 0:
            scales = convert.widen(memory.load("shared", first + 4 * token, 8), F32)
        for index in indices:
            acc[index] *= scales[token % 2]


def _scale_columns(config: WideConfig, acc: cute.Tensor, factors: list[Float32]) -> None:
    places = [_column_terms(config, row) for row in layout.thread_rows(config)]
    given = [convert.widen(memory.load("shared", place, TERM_BYTES), F32) for place in places]
    scale_columns(acc, [(scale * by, bias) for (scale, bias), by in zip(given, factors, strict=True)])
