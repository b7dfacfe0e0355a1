"""The way of C from registers to global memory: through shared memory, a box at a time.

Each warp stores its own rows from its own buffers, so the warps of an epilogue never wait for
each other. Lane 0 talks to TMA, because a bulk group belongs to the thread that committed it.
"""

import math
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx, tma
from gemm_amax_kernels.config.arguments import Sizes, Strides
from gemm_amax_kernels.config.formats import Number


class Boxes(NamedTuple):
    """How a warp's `rows` × `tile_n` part of a tile is cut into boxes."""

    output: Number
    rows: int
    tile_n: int
    longest_line: int = memory.LINE_BYTES
    buffers: int = 2  # a power of two

    @property
    def line_bytes(self) -> int:
        return math.gcd(self.longest_line, self.tile_n * self.output.bits // 8)

    @property
    def columns(self) -> int:
        return self.line_bytes * 8 // self.output.bits

    @property
    def per_tile(self) -> int:
        return self.tile_n // self.columns

    def describe(self, c: Int64, sizes: Sizes, strides: Strides) -> tma.TensorMap:
        extents = (Int64(sizes.n) * self.output.bits // 8, sizes.m, sizes.l)
        return tma.describe(c, extents, strides, self.rows, self.line_bytes)

    def claim(self, buffers: Int32, box: Any) -> Int32:
        """The buffer for a tile's `box`-th store, once TMA has read what it last held."""
        cute.arch.cp_async_bulk_wait_group(min(self.per_tile, self.buffers) - 1, read=True)
        cute.arch.sync_warp()
        return buffers + (box & self.buffers - 1) * self.rows * self.line_bytes

    def write(self, buffer: Int32, row: Int32, byte: Any, words: list[Uint32], size: int) -> None:
        memory.store("shared", buffer + memory.swizzled(row, byte, self.line_bytes), words, size)

    def send(self, buffer: Int32, c_map: tma.TensorMap, row: Int32, column: Int32, batch: Int32) -> None:
        # Every writer fences, or TMA, which reads through the async proxy, could miss its stores.
        ptx.emit("fence.proxy.async.shared::cta;")
        cute.arch.sync_warp()
        byte = (column >> 1) * (self.output.bits // 4)
        tma.store(c_map, (byte, row, batch), buffer, when=cute.arch.lane_idx() == 0)


def drain() -> None:
    """Shared memory must outlive the stores that read it."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
