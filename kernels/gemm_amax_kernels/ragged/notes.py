"""How the loader of a narrow kernel tells the other warps which tile is next: by a ring of notes."""

import cutlass.cute as cute
from cutlass import Boolean, Int32, Uint32

from gemm_amax_kernels.common import barriers, memory
from gemm_amax_kernels.common.barriers import Ring
from gemm_amax_kernels.common.memory import CHUNK_BYTES
from gemm_amax_kernels.ragged.config import NarrowConfig
from gemm_amax_kernels.ragged.schedule import Tile
from gemm_amax_kernels.streaming import layout

_NOTES, _NOTE_BYTES = 4, 2 * CHUNK_BYTES
_NO_TILE = -1  # in place of its steps


def _ring(config: NarrowConfig) -> Ring:
    """It follows that of the stages, and the notes follow it."""
    return Ring(layout.ring(config).end(), _NOTES)


def _note(config: NarrowConfig, index: Int32) -> Int32:
    return _ring(config).end() + _ring(config).stage(index) * _NOTE_BYTES


def init(config: NarrowConfig) -> None:
    _ring(config).init(1, 32 * (config.math_warps + config.reordering_warps))


def send(config: NarrowConfig, index: Int32, tile: Tile) -> None:
    words = list(map(Uint32, tile))
    _ring(config).wait_empty(index)
    memory.store("shared", _note(config, index), words[:4], CHUNK_BYTES)
    memory.store("shared", _note(config, index) + CHUNK_BYTES, words[4:], 8)
    barriers.arrive(_ring(config).full(index))


def send_end(config: NarrowConfig, index: Int32) -> None:
    send(config, index, Tile(*[Int32(_NO_TILE)] * len(Tile._fields)))


def read(config: NarrowConfig, index: Int32) -> Tile:
    note = _note(config, index)
    return Tile(
        *map(Int32, memory.load("shared", note, CHUNK_BYTES) + memory.load("shared", note + CHUNK_BYTES, 8))
    )


def has_tile(config: NarrowConfig, index: Int32) -> Boolean:
    """It waits for the note."""
    _ring(config).wait_full(index)
    return cute.arch.make_warp_uniform(read(config, index).steps) != _NO_TILE


def take(config: NarrowConfig, index: Int32) -> Tile:
    """`read`, for the last time."""
    tile = read(config, index)
    barriers.arrive(_ring(config).empty(index))
    return tile
