"""The loader claims a CTA's tiles, and tells the other warps of them by a ring of notes."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import barriers, memory
from gemm_amax_kernels.arch.barriers import Ring
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.grouped import RaggedConfig, Work
from gemm_amax_kernels.scheduler.grouped import schedule
from gemm_amax_kernels.scheduler.grouped.schedule import Tile
from gemm_amax_kernels.scheduler.grouped.table import Table

_NOTES, _NOTE_BYTES = 4, 2 * CHUNK_BYTES
_NO_TILE = -1  # in place of its steps


def _ring(config: RaggedConfig) -> Ring:
    """It follows that of the stages, and the notes follow it."""
    return Ring(Ring(memory.shared_base() + config.barrier_offset, config.stages).end(), _NOTES)


def _note(config: RaggedConfig, index: Int32) -> Int32:
    return _ring(config).end() + _ring(config).stage(index) * _NOTE_BYTES


def init(config: RaggedConfig) -> None:
    _ring(config).init(1, 32 * config.note_readers)


@cute.jit
def deal(
    config: Constexpr[RaggedConfig],
    load_tile: Constexpr[Any],
    sources: tuple,
    table: Table,
    claims: Int64,
    sizes: Sizes,
    work: Work,
) -> None:
    """The loader's whole job. It calls `load_tile(config, sources, tile, steps so far, work)` for each."""
    steps, index = Int32(0), Int32(0)
    number, count = cute.arch.block_idx()[0], schedule.count_tiles(table, work)
    while number < count:
        tile = schedule.find_tile(table, number, sizes, work)
        _send(config, index, tile)
        load_tile(config, sources, tile, steps, work)
        steps, index = steps + tile.steps, index + 1
        number = schedule.next_number(number, claims, work)
    _send(config, index, Tile(*[Int32(_NO_TILE)] * len(Tile._fields)))


def _send(config: RaggedConfig, index: Int32, tile: Tile) -> None:
    words = list(map(Uint32, tile))
    _ring(config).wait_empty(index)
    memory.store("shared", _note(config, index), words[:4], CHUNK_BYTES)
    memory.store("shared", _note(config, index) + CHUNK_BYTES, words[4:], 8)
    barriers.arrive(_ring(config).full(index))


def read(config: RaggedConfig, index: Int32) -> Tile:
    note = _note(config, index)
    return Tile(
        *map(Int32, memory.load("shared", note, CHUNK_BYTES) + memory.load("shared", note + CHUNK_BYTES, 8))
    )


def has_tile(config: RaggedConfig, index: Int32) -> Boolean:
    """It waits for the note."""
    _ring(config).wait_full(index)
    return cute.arch.make_warp_uniform(read(config, index).steps) != _NO_TILE


def take(config: RaggedConfig, index: Int32) -> Tile:
    """`read`, for the last time."""
    tile = read(config, index)
    barriers.arrive(_ring(config).empty(index))
    return tile
