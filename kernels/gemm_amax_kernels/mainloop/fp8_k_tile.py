"""What the FP8 main loops do with a stage: fold a thread's two rows of weights, multiply, and add.

Lane t of a quad takes the t-th block of the k-tile, and `rows` puts the tokens in the matching order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, wgmma
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, BF16, E2M1, E4M3, Number
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.weights import ScaledWeights
from gemm_amax_kernels.config.wide import WideConfig
from gemm_amax_kernels.formats import folding
from gemm_amax_kernels.mainloop.wide import layout

Rows = list[list[Uint32]]  # some words for the upper row, and for the lower


class Places(NamedTuple):
    """The start of shared memory. Then in the first stage: the tokens, and the lane's blocks and scales."""

    base: Int32
    tokens: Int32
    blocks: list[Int32]
    codes: list[Int32]


def _element(config: NarrowConfig | WideConfig) -> Number:
    return cast(ScaledWeights, config.weights).element


def find_places(config: NarrowConfig | WideConfig, first: Any, tokens_offset: int) -> Places:
    """`first` is the first stage.

    All go through a shuffle, or the compiler would work them out again in each k-tile, to spare registers.
    """
    lane, line_bytes = cute.arch.lane_idx(), config.weights.line_bytes
    rows, base = layout.thread_rows(config), cute.arch.make_warp_uniform(memory.shared_base())
    blocks = [
        first.weights + memory.swizzled(row, (lane & 3) * (line_bytes // 4), line_bytes) for row in rows
    ]
    codes = [first.scales + memory.scale_offset(row, lane & 3) for row in rows]
    blocks, codes = ([cute.arch.shuffle_sync(each, lane) for each in places] for places in (blocks, codes))
    return Places(base, base + tokens_offset, blocks, codes)


def pipeline(config: NarrowConfig | WideConfig, places: Places) -> Pipeline:
    return Pipeline(places.base + config.barrier_offset, config.stages)


def await_codes(config: NarrowConfig | WideConfig, places: Places, state: Int32) -> list[Uint32]:
    pipeline(config, places).wait_full(state)
    later = pipeline(config, places).stage(state) * ATOM_BYTES
    return [memory.load("shared", first + later, 1)[0] for first in places.codes]


def read_blocks(config: NarrowConfig | WideConfig, places: Places, state: Int32) -> Rows:
    """The swizzle may swap the two chunks of an fp8 block."""
    later = pipeline(config, places).stage(state) * config.weight_bytes
    chunks = range(0, config.weights.line_bytes // 4, CHUNK_BYTES)
    return [
        [word for byte in chunks for word in memory.load("shared", (first ^ byte) + later, CHUNK_BYTES)]
        for first in places.blocks
    ]


def read_top(config: NarrowConfig | WideConfig, places: Places, state: Int32) -> Uint32:
    """For `plan`, from a stage that is full. That is sooner than by shuffles, in more instructions."""
    later = pipeline(config, places).stage(state) * ATOM_BYTES
    rows = [memory.load("shared", (first & -ATOM_BLOCKS) + later, ATOM_BLOCKS)[0] for first in places.codes]
    first, second = (convert.permute(rows[0], rows[1], which) for which in (0x5410, 0x7632))
    high_bytes = folding.larger(folding.larger(first, second), folding.larger(first << 8, second << 8))
    return convert.permute(high_bytes, 0, 0x4341)


def plan(
    config: NarrowConfig | WideConfig, places: Places, codes: list[Uint32], top: Uint32 | None = None
) -> tuple[Rows, Uint32]:
    """What folds each block to the largest scale of its k-tile, and those two scales, for `add`.

    The two rows go through it together, as the halves of a word.
    """
    own = codes[0] + (codes[1] << 16)
    if top is None:
        top = own
        for distance in (1, 2):
            top = folding.larger(top, cute.arch.shuffle_sync_bfly(top, distance))
    down = top - own
    if _element(config) == E2M1:
        down = ptx.compute(Uint32, "min.u16x2 $0, $1, $2;", down, Uint32(folding.LAST_ENTRY * 0x10001))
        entries = (down & 0xFFFF) * folding.ENTRY_BYTES, down // (0x10000 // folding.ENTRY_BYTES)
        folders = [folding.read_table(config, places.base, Int32(each)) for each in entries]
    else:
        folders = [[folding.factor(Int32(each))] for each in (down & 0xFFFF, down >> 16)]
    return folders, folding.scale_pair(top)


def plan_to(
    config: NarrowConfig | WideConfig, places: Places, codes: list[Uint32], tops: Sequence[Uint32]
) -> Rows:
    """What folds each block to its row's byte in `tops`."""
    downs = [Int32(top - code) for top, code in zip(tops, codes, strict=True)]
    if _element(config) != E2M1:
        return [[folding.factor(down)] for down in downs]
    entries = [cutlass.min(down, folding.LAST_ENTRY) * folding.ENTRY_BYTES for down in downs]
    return [folding.read_table(config, places.base, each) for each in entries]


def fold(config: NarrowConfig | WideConfig, blocks: Rows, folders: Rows) -> Rows:
    return [folding.apply(_element(config).bits, *row) for row in zip(blocks, folders, strict=True)]


def start(
    config: NarrowConfig | WideConfig,
    places: Places,
    partial: cute.Tensor,
    rows: Rows,
    state: Int32,
    token: int,
) -> None:
    """The MMAs of as many tokens as `partial` has, from `token` on."""
    stage_chunks, line_chunks = config.token_bytes // CHUNK_BYTES, LINE_BYTES // CHUNK_BYTES
    later = pipeline(config, places).stage(state) * stage_chunks + token * line_chunks
    wgmma.multiply_registers(E4M3, partial, rows, places.tokens, accumulate=False, chunks_on=later)


def add(acc: cute.Tensor, token: int, partial: cute.Tensor, scales: Uint32 | None) -> None:
    """In float32, under any `scales` from `plan`. It stays before the MMAs that reuse `partial`."""
    by = None if scales is None else convert.widen([scales], BF16)
    for index in range(cute.size(partial)):
        at = token // 2 + index
        if by is None:
            (acc[at],) = ptx.fetch([Float32], "add.rn.f32 $0, $1, $2;", partial[index], acc[at])
        else:
            factors = partial[index], by[index // 2 % 2]
            (acc[at],) = ptx.fetch([Float32], "fma.rn.f32 $0, $1, $2, $3;", *factors, acc[at])
