"""The main loop on the bfloat16 tensor cores.

Each lane reads the very pairs of k that wgmma expects of it. That costs more instructions than the order
of `streaming`, but they are spread over many tokens, and a plain A needs no pass at all.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx, wgmma
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, BF16, E2M1, ceil_div
from gemm_amax_kernels.config.wide import TILE_K, WideConfig
from gemm_amax_kernels.formats import decoding
from gemm_amax_kernels.mainloop.wide import layout
from gemm_amax_kernels.mainloop.wide.layout import Stage

_PAIRS_APART = 8  # in k, from one of a lane's pairs to the next


def set_up(config: WideConfig) -> None:
    """It needs no table."""


def multiply(config: WideConfig, acc: cute.Tensor, first_state: Int32, k_tiles: Int32, k_left: Int32) -> None:
    """A stage is decoded while the MMAs of the one before it run, so two sets of registers take turns."""
    (_ahead if config.is_grouped else _in_step)(config, acc, first_state, k_tiles, k_left)


@cute.jit
def _ahead(
    config: Constexpr[WideConfig], acc: cute.Tensor, first_state: Int32, k_tiles: Int32, k_left: Int32
) -> None:
    """For a kernel with several loops. It decodes the last stage twice, and is a little slower.

    In `_in_step` an MMA runs on into the next k-tile, and ptxas keeps its 16 registers from all other code.
    """
    acc.fill(0.0)
    pipeline, last_state = layout.pipeline(config), first_state + 2 * k_tiles - 1
    rows = _await_rows(config, first_state, 0, k_left)
    for state in cutlass.range(first_state, last_state, 2, unroll=1):
        k_here = k_left - (state - first_state) * config.stage_k
        _start(config, acc, rows, state)
        rows = _await_rows(config, state + 1, 1, k_here - config.stage_k)
        _start(config, acc, rows, state + 1)
        wgmma.wait(1)
        pipeline.release(state, config.cluster)
        rows = _await_rows(config, cutlass.min(state + 2, last_state), 0, k_here - TILE_K)
        wgmma.wait(0)
        pipeline.release(state + 1, config.cluster)


def _start(config: WideConfig, acc: cute.Tensor, rows: list[list[Uint32]], state: Int32) -> None:
    """If the tile takes two MMAs, every width is cut at one place, or ptxas runs them one by one."""
    at_once = config.tile_tokens // ceil_div(config.tile_tokens, wgmma.MOST_COLUMNS)
    wgmma.multiply_registers(BF16, acc, rows, layout.stage(config, state).tokens, at_once=at_once)


def _await_rows(config: WideConfig, state: Int32, half: int, k_left: Int32) -> list[list[Uint32]]:
    layout.pipeline(config).wait_full(state)
    return _decode(config, layout.stage(config, state), half, k_left)


@cute.jit
def _in_step(
    config: Constexpr[WideConfig], acc: cute.Tensor, first_state: Int32, k_tiles: Int32, k_left: Int32
) -> None:
    acc.fill(0.0)
    for k_tile in cutlass.range(k_tiles, unroll=1):
        for half in cutlass.range_constexpr(config.stages_per_k_tile):
            state = first_state + k_tile * config.stages_per_k_tile + half
            rows = _await_rows(config, state, half, k_left - k_tile * TILE_K - half * config.stage_k)
            _start(config, acc, rows, state)
            wgmma.wait(1)
            layout.pipeline(config).release(state - 1, config.cluster, when=state > first_state)
    wgmma.wait(0)
    layout.pipeline(config).release(first_state + k_tiles * config.stages_per_k_tile - 1, config.cluster)


def _decode(config: WideConfig, stage: Stage, half: int, k_left: Int32) -> list[list[Uint32]]:
    """The thread's upper and lower row of a stage, as bfloat16 pairs."""
    kind, rows = config.weights, layout.thread_rows()
    codes = [_read_codes(config, stage, row, half, k_left) for row in rows]
    pairs = [_read_pairs(config, stage, row) for row in rows]
    per_block = kind.blocking.size // _PAIRS_APART
    blocks = [row[start : start + per_block] for row in pairs for start in range(0, len(row), per_block)]
    scaled = [pair for block in decoding.scale(kind, blocks, codes[0] + codes[1]) for pair in block]
    return [scaled[: len(pairs[0])], scaled[len(pairs[0]) :]]


def _read_codes(
    config: WideConfig, stage: Stage, row: Int32, half: int, k_left: Int32
) -> list[decoding.Code]:
    """Past K the elements are zeros, but their scales are padding and may be NaN."""
    size = config.weights.blocking.size
    blocks = config.stage_k // size
    first = stage.scales + memory.scale_offset(row, Int32(half * blocks % ATOM_BLOCKS))
    (word,) = memory.load("shared", first, blocks)
    inside = cutlass.max((k_left + (size - 1)) >> (size.bit_length() - 1), 0)
    word &= ~ptx.compute(Uint32, "shl.b32 $0, 0xffffffff, $1;", 8 * inside)  # PTX clamps a long shift
    return [decoding.Code(word, block, blocks) for block in range(blocks)]


def _read_pairs(config: WideConfig, stage: Stage, row: Int32) -> list[Uint32]:
    """The elements as `decoding.scale` takes them."""
    element, line_bytes = config.weights.element, config.weight_line_bytes
    size = element.bits // 4  # the bytes of a pair
    first = stage.weights + size * (cute.arch.lane_idx() & 3)
    pairs = []
    for byte in range(0, line_bytes, 4 * size):
        chunk, offset = byte & -memory.CHUNK_BYTES, byte % memory.CHUNK_BYTES
        (stored,) = memory.load("shared", first + memory.swizzled(row, chunk, line_bytes) + offset, size)
        if element == E2M1:
            pairs.append(decoding.tiny_pair(stored))
        else:
            pairs.append(convert.to_bf16x2([stored], element)[0])
    return pairs
