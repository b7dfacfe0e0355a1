"""Multiply the elements of A and B by their scales, into K-major bfloat16.

An element has at most 4 significant bits and a scale 1, or 2 and 4 for NVFP4, so each product is exact in
bfloat16's 8. One launch serves both operands. A thread takes 8 rows × 8 values of K, and has all its loads
in flight before it uses the first. No thread waits for another.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import convert, memory, ptx
from gemm_amax_kernels.config.arguments import Layout, Sizes, Strides
from gemm_amax_kernels.config.dense import BF16_BYTES
from gemm_amax_kernels.config.formats import E2M1, E4M3, E5M2, Blocking, Number, ceil_div
from gemm_amax_kernels.config.passes import DecodeConfig
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.scheduler import static as scheduler

SQUARE = 8
TILE_ROWS, TILE_K = 64, 256
THREADS = TILE_ROWS * TILE_K // SQUARE**2


class Job(NamedTuple):
    """One operand, and where it goes."""

    elements: Int64
    scales: Int64
    decoded: Int64
    rows: Int32
    layout: Layout
    decoded_strides: Strides


class Square(NamedTuple):
    """A thread's first row and first k."""

    row: Int32
    k: Int32
    batch: Int32


def count_tiles(rows: Int32, sizes: Sizes) -> Int32:
    return ceil_div(rows, TILE_ROWS) * ceil_div(sizes.k, TILE_K) * sizes.l


@cute.jit
def launch(
    config: Constexpr[DecodeConfig],
    a: cute.Pointer,
    b: cute.Pointer,
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    a_decoded: cute.Pointer,
    b_decoded: cute.Pointer,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    sizes: Sizes,
    a_layout: Layout,
    b_layout: Layout,
    a_decoded_strides: Strides,
    b_decoded_strides: Strides,
    stream: CUstream,
) -> None:
    """With an M of 0, only B is decoded."""
    a_job = Job(a.toint(), sfa.toint(), a_decoded.toint(), sizes.m, a_layout, a_decoded_strides)
    b_job = Job(b.toint(), sfb.toint(), b_decoded.toint(), sizes.n, b_layout, b_decoded_strides)
    tiles = count_tiles(sizes.m, sizes) + count_tiles(sizes.n, sizes)
    kernel(config, a_job, b_job, amax_word.toint(), fresh_amax, sizes).launch(
        grid=(tiles, 1, 1),
        block=(THREADS, 1, 1),
        min_blocks_per_mp=4,
        preferred_smem_carveout=0,
        stream=stream,
    )


@cute.kernel
def kernel(
    config: Constexpr[DecodeConfig], a_job: Job, b_job: Job, amax_word: Int64, fresh_amax: Int32, sizes: Sizes
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    amax.prepare(amax_word, fresh_amax)
    tile = cute.arch.block_idx()[0]
    # A goes last, as the GEMM starts with a band of A against all of B.
    b_tiles = count_tiles(sizes.n, sizes)
    if tile < b_tiles:
        decode_tile(config.blocking, b_job, sizes.k, tile)
    else:
        decode_tile(config.blocking, a_job, sizes.k, tile - b_tiles)


@cute.jit
def decode_tile(blocking: Constexpr[Blocking], job: Job, k: Int32, tile: Int32) -> None:
    square = find_square(job, k, tile)
    if (square.row < job.rows) & (square.k < k):
        if cutlass.const_expr(blocking.bits == 4):
            decode_square(blocking, E2M1, job, k, square, load_rows(blocking, job, square))
        else:
            words = cute.make_rmem_tensor(SQUARE * SQUARE // 4, Uint32)
            if job.layout.k_major:
                fill(words, load_rows(blocking, job, square))
            else:
                fill(words, load_columns(job, k, square))
            if job.layout.is_e5m2:
                decode_square(blocking, E5M2, job, k, square, words)
            else:
                decode_square(blocking, E4M3, job, k, square, words)


def fill(registers: cute.Tensor, words: list[Uint32]) -> None:
    for index, word in enumerate(words):
        registers[index] = word


def find_square(job: Job, k: Int32, tile: Int32) -> Square:
    """Neighbouring threads take squares that are neighbours in the operand's memory."""
    rest, tile_k = scheduler.divide(tile, ceil_div(k, TILE_K))
    batch, tile_row = scheduler.divide(rest, ceil_div(job.rows, TILE_ROWS))
    thread = cute.arch.thread_idx()[0]
    along_k = scheduler.divide(thread, TILE_K // SQUARE)
    along_rows = scheduler.divide(thread, TILE_ROWS // SQUARE)
    down = ptx.select(job.layout.k_major != 0, along_k[0], along_rows[1])
    across = ptx.select(job.layout.k_major != 0, along_k[1], along_rows[0])
    return Square(tile_row * TILE_ROWS + down * SQUARE, tile_k * TILE_K + across * SQUARE, batch)


def load_lines(job: Job, first: Int32, lines: Int32, byte: Int32, size: int, batch: Int32) -> list[Uint32]:
    """`size` bytes from each of 8 lines. Past the last line it repeats that one, to no effect on C."""
    words = []
    for index in range(SQUARE):
        line = cutlass.min(first + index, lines - 1)
        address = memory.line_address(job.elements, job.layout.strides, line, batch)
        words += memory.load("global.nc", address + Int64(byte), size)
    return words


def load_rows(blocking: Blocking, job: Job, square: Square) -> list[Uint32]:
    size = SQUARE * blocking.bits // 8
    return load_lines(job, square.row, job.rows, (square.k >> 3) * size, size, square.batch)


def load_columns(job: Job, k: Int32, square: Square) -> list[Uint32]:
    """What `load_rows` gives, from an M- or N-major operand."""
    words = load_lines(job, square.k, k, square.row, SQUARE, square.batch)
    rows = []
    for half in (words[0::2], words[1::2]):
        for early, late in zip(
            convert.transpose_bytes(half[:4]), convert.transpose_bytes(half[4:]), strict=True
        ):
            rows += [early, late]
    return rows


def decode_square(
    blocking: Blocking, element: Number, job: Job, k: Int32, square: Square, words: cute.Tensor | list[Uint32]
) -> None:
    # The scales of 8 rows lie in one atom, 16 bytes apart, whether or not all the rows exist.
    blocks, block = ceil_div(k, blocking.size), square.k // blocking.size
    first_scale = memory.scale_address(job.scales, job.rows, blocks, square.row, block, square.batch)
    scales = [memory.load("global.nc", first_scale + 16 * index, 1)[0] for index in range(SQUARE)]
    target = memory.line_address(job.decoded, job.decoded_strides, square.row, square.batch)
    target += Int64(square.k * BF16_BYTES)
    for index in range(SQUARE):
        count = element.bits // 4
        pairs = convert.to_bf16x2([words[count * index + word] for word in range(count)], element)
        scale = convert.scale_to_bf16x2(scales[index], blocking.scale)
        scaled = [convert.multiply_bf16x2(pair, scale) for pair in pairs]
        address = target + index * job.decoded_strides.line
        memory.store("global", address, scaled, SQUARE * BF16_BYTES, when=square.row + index < job.rows)
