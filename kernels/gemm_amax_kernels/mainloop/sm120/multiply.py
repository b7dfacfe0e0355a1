"""A consumer warp's pass along K, for its 16 rows of one tile. It reads all of B's tile into registers."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, scaled_mma, warp_mma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.arch.scaled_mma import K_BYTES, Fragment
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, E5M2, Number, ceil_div
from gemm_amax_kernels.config.sm120 import Sm120Config
from gemm_amax_kernels.mainloop.sm120 import shared
from gemm_amax_kernels.mainloop.sm120.shared import Stage
from gemm_amax_kernels.scheduler.work_tile import WorkTile

_MATRICES = 4  # of one ldmatrix, each 8 lines of 16 bytes


class Flavours(NamedTuple):
    a_is_e5m2: Int32
    b_is_e5m2: Int32


@cute.jit
def accumulate(
    config: Constexpr[Sm120Config],
    acc: cute.Tensor,
    first_state: Int32,
    tile: WorkTile,
    warp: Int32,
    k: Int32,
    flavours: Flavours,
) -> None:
    """The types are part of the instruction, so there is a loop for each pair of them."""
    warp_mma.clear(acc)
    offsets = _find_offsets(config, tile, warp)
    for index in cutlass.range_constexpr(len(config.elements)):
        if _are(config.elements[index], flavours):
            for k_tile in cutlass.range(tile.k_tiles, unroll=1):
                _take_stage(config, config.elements[index], acc, first_state + k_tile, offsets, k_tile, k)


def _are(elements: tuple[Number, Number], flavours: Flavours) -> cutlass.Boolean:
    return (flavours.a_is_e5m2 == int(elements[0] == E5M2)) & (flavours.b_is_e5m2 == int(elements[1] == E5M2))


def _b_chunks(config: Sm120Config) -> int:
    """Of a row, in one MMA."""
    return K_BYTES // CHUNK_BYTES * config.b.bits // config.a.bits


def _find_offsets(config: Sm120Config, tile: WorkTile, warp: Int32) -> Stage:
    """Of what the lane reads first, from the start of each part of a stage."""
    lane, top, chunks = cute.arch.lane_idx(), warp * config.warp_rows, _b_chunks(config)
    row, byte = (
        (lane & 15, (lane >> 4) * CHUNK_BYTES) if config.a == config.b else (lane >> 2, (lane & 3) * 8)
    )
    a = memory.swizzled(top + row, byte, config.line_bytes(config.a))
    eight, chunk = lane >> 2 + chunks, lane >> 3 & chunks - 1
    b = memory.swizzled(8 * eight + (lane & 7), chunk * CHUNK_BYTES, config.line_bytes(config.b))
    scaled_row = (tile.m & ATOM_ROWS - 1) + top + (lane >> 2) + 8 * (lane & 1)
    a_scales = Int32(scaled_row >= ATOM_ROWS) * config.strip_bytes + memory.scale_offset(scaled_row, 0)
    return Stage(a, b, a_scales, lane * CHUNK_BYTES)


def _take_stage(
    config: Sm120Config,
    elements: tuple[Number, Number],
    acc: cute.Tensor,
    state: Int32,
    offsets: Stage,
    k_tile: Int32,
    k: Int32,
) -> None:
    stage, mma_k = shared.stage(config, state), scaled_mma.elements_along_k(config.a)
    blocks_left = ceil_div(k, config.a.size) - k_tile * (config.tile_k // config.a.size)
    shared.pipeline(config).wait_full(state)
    scales = [_read_scales(stage, offsets, atom, blocks_left) for atom in range(config.b_atoms)]
    for mma in range(config.tile_k // mma_k):
        atom, byte = divmod(mma * mma_k // config.a.size, ATOM_BLOCKS)
        of_a, *of_b = scales[atom]
        a = Fragment(elements[0], _read_a(config, stage.a + (offsets.a ^ mma * K_BYTES)), of_a, byte)
        b = _read_b(config, stage.b + (offsets.b ^ mma * _b_chunks(config) * CHUNK_BYTES))
        columns = [Fragment(elements[1], words, of_b[i % 4], byte, i // 4) for i, words in enumerate(b)]
        (scaled_mma.emulate if config.emulates else scaled_mma.add)(config.a, acc, a, columns)
    # The lanes' reads come before the release, and so before TMA's next writes, which are the async proxy's.
    ptx.emit("fence.proxy.async.shared::cta;")
    cute.arch.sync_warp()
    shared.pipeline(config).release(state)


def _read_scales(stage: Stage, offsets: Stage, atom: int, blocks_left: Int32) -> list[Uint32]:
    """A word of A's, and four of B's. Word j of a quad's lane t is that of column 32t + 8j + the quad.

    Past K the elements are zeros, but the scales are padding and may be NaN. An atom wholly past K is zeros.
    """
    past_k = cutlass.min(cutlass.max((atom + 1) * ATOM_BLOCKS - blocks_left, 0), ATOM_BLOCKS - 1)
    words = memory.load("shared", stage.a_scales + offsets.a_scales + atom * ATOM_BYTES, ATOM_BLOCKS)
    words += memory.load_matrices(stage.b_scales + offsets.b_scales + atom * ATOM_BYTES)
    return [word & Uint32(0xFFFFFFFF) >> Uint32(8 * past_k) for word in words]


def _read_a(config: Sm120Config, address: Int32) -> list[Uint32]:
    """A lane gets 8 neighbouring elements of packed fp4, the even ones first. So fp8 is put in that order."""
    if config.a == config.b:
        return memory.load_matrices(address)
    rows = [memory.load("shared", address + lower * SWIZZLE_BYTES, 8) for lower in (0, 1)]
    return [convert.permute(low, high, parity) for parity in (0x6420, 0x7531) for low, high in rows]


def _read_b(config: Sm120Config, address: Int32) -> list[list[Uint32]]:
    """Two words for each 8 columns."""
    lines = 8 * _MATRICES // _b_chunks(config)
    starts = range(0, config.tile_n * config.line_bytes(config.b), lines * config.line_bytes(config.b))
    words = [word for start in starts for word in memory.load_matrices(address + start)]
    if config.a != config.b:
        return list(map(scaled_mma.widen_fp4, words))
    return [words[first : first + 2] for first in range(0, len(words), 2)]
