"""The loader tells the other warps of each tile that it has claimed, by a ring of notes."""

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gemm_amax_kernels.arch import barriers, memory
from gemm_amax_kernels.arch.barriers import Ring
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Config = NarrowConfig | WideConfig
_NOTES, _NOTE_BYTES = 4, 2 * CHUNK_BYTES
_NO_TILE = -1  # in place of its steps


def _ring(config: Config) -> Ring:
    """It follows that of the stages, and the notes follow it."""
    return Ring(Ring(memory.shared_base() + config.barrier_offset, config.stages).end(), _NOTES)


def _note(config: Config, index: Int32) -> Int32:
    return _ring(config).end() + _ring(config).stage(index) * _NOTE_BYTES


def init(config: Config) -> None:
    _ring(config).init(1, 32 * config.note_readers)


def send_the_end(config: Config, index: Int32) -> None:
    send(config, index, WorkTile(*[Int32(_NO_TILE)] * len(WorkTile._fields)))


def send(config: Config, index: Int32, tile: WorkTile) -> None:
    words = list(map(Uint32, (tile.group, tile.m, tile.m_end, tile.n, tile.column, tile.k_tiles)))
    _ring(config).wait_empty(index)
    memory.store("shared", _note(config, index), words[:4], CHUNK_BYTES)
    memory.store("shared", _note(config, index) + CHUNK_BYTES, words[4:], 8)
    barriers.arrive(_ring(config).full(index))


def read(config: Config, index: Int32) -> WorkTile:
    note = _note(config, index)
    return WorkTile.in_group(
        *map(Int32, memory.load("shared", note, CHUNK_BYTES) + memory.load("shared", note + CHUNK_BYTES, 8))
    )


def has_tile(config: Config, index: Int32) -> Boolean:
    """It waits for the note."""
    _ring(config).wait_full(index)
    return cute.arch.make_warp_uniform(read(config, index).k_tiles) != _NO_TILE


def take(config: Config, index: Int32) -> WorkTile:
    """`read`, for the last time."""
    tile = read(config, index)
    barriers.arrive(_ring(config).empty(index))
    return tile
