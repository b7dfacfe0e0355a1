"""The main loop on the 16-bit tensor cores.

Each lane reads the very pairs of k that wgmma expects of it. That costs more instructions than the order
of the narrow loop, but they are spread over many tokens, and a plain A needs no pass at all. Transposed
weights come in that order anyway, and their format reads them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, warp_mma, wgmma
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, E2M1, F16, ceil_div
from gemm_amax_kernels.config.wide import TILE_K, WideConfig
from gemm_amax_kernels.formats import decoding, float16, fp8_block, transposed
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.mainloop.wide.layout import Stage

_PAIRS_APART = 8  # in k, from one of a lane's pairs to the next
_Offsets = transposed.Offsets | None


class _Stored(NamedTuple):
    """The thread's upper and lower row of a stage: the bytes of each pair, and a word of scales."""

    pairs: list[list[Uint32]]
    codes: list[Uint32]


def multiply(
    config: WideConfig,
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    k_left: Int32,
    group: Int32 | None = None,
) -> None:
    """A stage is decoded while the MMAs of the one before it run, so two sets of registers take turns.

    The tile of a `group` has all of K.
    """
    loop, offsets = _ahead if config.is_grouped or config.has_fractions else _in_step, None
    if config.weights.is_transposed:
        first_row = Int32(0) if group is None else transposed.first_row(group, k_left)
        offsets = transposed.Offsets(cute.arch.thread_idx()[0] >> 5, first_row)
    loop(config, acc, first_state, k_tiles, k_left, offsets)


@cute.jit
def _ahead(
    config: Constexpr[WideConfig],
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    k_left: Int32,
    offsets: _Offsets,
) -> None:
    """For several loops in a kernel, or fractions. It decodes the last stage twice, and is a little slower.

    In `_in_step` an MMA runs on into the next k-tile, and ptxas keeps its 16 registers from all other code.
    """
    acc.fill(0.0)
    pipeline, last_state = layout.pipeline(config), first_state + 2 * k_tiles - 1
    rows = _decode(config, _await(config, first_state, 0, k_left, offsets))
    for state in cutlass.range(first_state, last_state, 2, unroll=1):
        k_here = k_left - (state - first_state) * config.stage_k
        _start(config, acc, rows, state)
        rows = _decode(config, _await(config, state + 1, 1, k_here - config.stage_k, offsets))
        _start(config, acc, rows, state + 1)
        for half in cutlass.range_constexpr(2):
            _add_outliers(config, acc, state + half, half, k_here - half * config.stage_k)
        wgmma.wait(1)
        pipeline.release(state, config.cluster)
        rows = _decode(
            config, _await(config, cutlass.min(state + 2, last_state), 0, k_here - TILE_K, offsets)
        )
        ratios = _ratios(config, state + 1, last_state)
        wgmma.wait(0)
        pipeline.release(state + 1, config.cluster)
        _rescale(acc, ratios)


def _read_floats(config: WideConfig, stage: Stage) -> list[Uint32]:
    return [
        memory.load("shared", stage.scales + memory.scale_offset(row, 0), 4)[0]
        for row in layout.thread_rows(config)
    ]


def _ratios(config: WideConfig, state: Int32, last_state: Int32) -> list[Float32]:
    """From this stage's units to the next one's, or at the end to ones."""
    if not config.has_fractions:
        return []
    own, following = (
        map(fp8_block.fraction, _read_floats(config, layout.stage(config, each)))
        for each in (state, cutlass.min(state + 1, last_state))
    )
    units = (ptx.select(state < last_state, each, Float32(1)) for each in following)
    return list(map(fp8_block.ratio, own, units))


def _rescale(acc: cute.Tensor, ratios: list[Float32]) -> None:
    for index in range(cute.size(acc)) if ratios else ():
        acc[index] = convert.multiply(acc[index], ratios[wgmma.offset(index)[0] // 8])


@cute.jit
def _in_step(
    config: Constexpr[WideConfig],
    acc: cute.Tensor,
    first_state: Int32,
    k_tiles: Int32,
    k_left: Int32,
    offsets: _Offsets,
) -> None:
    acc.fill(0.0)
    for k_tile in cutlass.range(k_tiles, unroll=1):
        for half in cutlass.range_constexpr(config.stages_per_k_tile):
            state = first_state + k_tile * config.stages_per_k_tile + half
            k_here = k_left - k_tile * TILE_K - half * config.stage_k
            stored = _await(config, state, half, k_here, offsets)
            _start(config, acc, _decode(config, stored), state)
            _add_outliers(config, acc, state, half, k_here, stored.codes)
            wgmma.wait(1)
            layout.pipeline(config).release(state - 1, config.cluster, when=state > first_state)
    wgmma.wait(0)
    layout.pipeline(config).release(first_state + k_tiles * config.stages_per_k_tile - 1, config.cluster)


def _start(config: WideConfig, acc: cute.Tensor, rows: list[list[Uint32]], state: Int32) -> None:
    """If the tile takes two MMAs, every width is cut at one place, or ptxas runs them one by one."""
    at_once = config.tile_tokens // ceil_div(config.tile_tokens, wgmma.MOST_COLUMNS)
    wgmma.multiply_registers(config.operand, acc, rows, layout.stage(config, state).tokens, at_once=at_once)


def _await(
    config: WideConfig, state: Int32, half: int, k_left: Int32, offsets: _Offsets
) -> _Stored | transposed.Half:
    layout.pipeline(config).wait_full(state)
    stage = layout.stage(config, state)
    if offsets:
        return layout.transposed(config).read_half(stage.weights, stage.scales, half, k_left, offsets)
    codes = _read_codes(config, stage, half, k_left)
    return _Stored(_read_pairs(config, stage), codes)


def _read_codes(config: WideConfig, stage: Stage, half: int, k_left: Int32) -> list[Uint32]:
    """Past K the elements are zeros, but their scales are padding and may be NaN."""
    if config.has_fractions:
        return [fp8_block.exponent(each) * 0x0101 for each in _read_floats(config, stage)]
    size = config.weights.blocking.size
    blocks = config.stage_k // size
    inside = cutlass.max((k_left + (size - 1)) >> (size.bit_length() - 1), 0)
    mask = ~ptx.compute(Uint32, "shl.b32 $0, 0xffffffff, $1;", 8 * inside)  # PTX clamps a long shift
    offsets = (
        memory.scale_offset(row, Int32(half * blocks % ATOM_BLOCKS)) for row in layout.thread_rows(config)
    )
    return [memory.load("shared", stage.scales + offset, blocks)[0] & mask for offset in offsets]


def _read_pairs(config: WideConfig, stage: Stage) -> list[list[Uint32]]:
    line_bytes, size = config.weight_line_bytes, config.weights.bits // 4  # the bytes of a pair
    first = stage.weights + size * (cute.arch.lane_idx() & 3)
    places = [divmod(byte, CHUNK_BYTES) for byte in range(0, line_bytes, 4 * size)]
    return [
        [
            memory.load("shared", first + memory.swizzled(row, chunk * CHUNK_BYTES, line_bytes) + byte, size)[
                0
            ]
            for chunk, byte in places
        ]
        for row in layout.thread_rows(config)
    ]


def _codes(config: WideConfig, words: list[Uint32]) -> list[decoding.Code]:
    blocks = config.stage_k // config.weights.blocking.size
    return [decoding.Code(word, block, blocks) for word in words for block in range(blocks)]


def _blocks(config: WideConfig, rows: list[list[Uint32]]) -> decoding.Blocks:
    """Of both rows in turn, as `decoding.scale` takes them."""
    element, operand, count = (
        config.weights.element,
        config.operand,
        config.weights.blocking.size // _PAIRS_APART,
    )
    pairs = [
        decoding.tiny_pair(each, operand)
        if element == E2M1
        else decoding.fp8_pairs(each, element, operand)[0]
        for each in rows[0] + rows[1]
    ]
    return [pairs[start : start + count] for start in range(0, len(pairs), count)]


def _decode(config: WideConfig, stored: _Stored | transposed.Half) -> list[list[Uint32]]:
    if isinstance(stored, transposed.Half):
        return layout.transposed(config).decode_half(stored)
    scale = float16.scale if config.operand == F16 else decoding.scale
    return decoding.as_rows(
        scale(config.weights, _blocks(config, stored.pairs), _codes(config, stored.codes))
    )


def _add_outliers(
    config: WideConfig,
    acc: cute.Tensor,
    state: Int32,
    half: int,
    k_left: Int32,
    words: list[Uint32] | None = None,
) -> None:
    def lines() -> Iterator[float16.Line]:
        wgmma.wait(0)
        blocks = _blocks(config, _read_pairs(config, stage))
        yield float16.Line(blocks, list(map(ptx.afresh, codes)), warp_mma.reader(stage.tokens))

    if config.weights.has_outliers(config.operand):
        stage = layout.stage(config, state)
        codes = [each.alone() for each in _codes(config, words or _read_codes(config, stage, half, k_left))]
        float16.add_outliers(config.weights, acc, codes, lines)
