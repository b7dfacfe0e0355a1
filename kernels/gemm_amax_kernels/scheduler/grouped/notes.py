"""The thread that claims or finds a CTA's tiles tells the other warps of each, by a pipeline of notes."""

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gemm_amax_kernels.arch import barriers, memory
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Config = NarrowConfig | WideConfig | ScaledConfig
_NOTES, _NOTE_BYTES = 4, 2 * CHUNK_BYTES
_NO_TILE = -1  # in place of its k-tiles


def _pipeline(config: Config) -> Pipeline:
    """It follows that of the stages, and the notes follow it."""
    return Pipeline(Pipeline(memory.shared_base() + config.barrier_offset, config.stages).end(), _NOTES)


def _note(config: Config, index: Int32) -> Int32:
    return _pipeline(config).end() + _pipeline(config).stage(index) * _NOTE_BYTES


def init(config: Config) -> None:
    _pipeline(config).init(1, 32 * config.note_readers)


def send_the_end(config: Config, index: Int32) -> None:
    send(config, index, WorkTile(*[Int32(_NO_TILE)] * len(WorkTile._fields)))


def send(config: Config, index: Int32, tile: WorkTile) -> None:
    first, fifth = (tile.group, tile.column) if config.is_grouped else (tile.batch, tile.k_begin)
    words = list(map(Uint32, (first, tile.m, tile.m_end, tile.n, fifth, tile.k_tiles)))
    _pipeline(config).wait_empty(index)
    memory.store("shared", _note(config, index), words[:4], CHUNK_BYTES)
    memory.store("shared", _note(config, index) + CHUNK_BYTES, words[4:], 8)
    barriers.arrive(_pipeline(config).full(index))


def read(config: Config, index: Int32) -> WorkTile:
    note = _note(config, index)
    return (WorkTile.in_group if config.is_grouped else WorkTile.of)(
        *map(Int32, memory.load("shared", note, CHUNK_BYTES) + memory.load("shared", note + CHUNK_BYTES, 8))
    )


def has_tile(config: Config, index: Int32) -> Boolean:
    """It waits for the note."""
    _pipeline(config).wait_full(index)
    return cute.arch.make_warp_uniform(read(config, index).k_tiles) != _NO_TILE


def take(config: Config, index: Int32) -> WorkTile:
    """`read`, for the last time."""
    tile = read(config, index)
    barriers.arrive(_pipeline(config).empty(index))
    return tile


def take_uniform(config: Config, index: Int32) -> WorkTile:
    """`take`, into uniform registers."""
    return WorkTile(*map(cute.arch.make_warp_uniform, take(config, index)))
