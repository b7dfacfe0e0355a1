"""The warp-level MMA, 8 tokens at a time. Its operands and sums lie in registers as wgmma's do.

Hopper uses it for the fewest tokens. A wgmma with its first operand in registers holds up its warp for some
15 cycles however narrow it is, and the decoding needs those cycles.
"""

import functools
from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.config.formats import Number

SUMS = 4  # of a thread, for 8 tokens


def accumulators(n: int) -> cute.Tensor:
    return cute.make_rmem_tensor(n // 8 * SUMS, Float32)


def clear(acc: cute.Tensor) -> None:
    """After `fill`, LLVM would keep the sums in pairs of 64 bits, and ptxas move each in every k-tile."""
    for index in range(cute.size(acc)):
        acc[index] = 0.0


def _offset(lane: Int32) -> Int32:
    return memory.swizzled(lane & 7, (lane >> 3) * CHUNK_BYTES)


def find_offset() -> Int32:
    """Of the lane's first chunk in a line of 8 tokens. Through a shuffle, so it is worked out once."""
    return ptx.afresh(_offset(cute.arch.lane_idx()))


def _read_line(b: Int32, eight: int) -> list[Uint32]:
    """The lane's pairs of the `eight`-th 8 tokens, from one line of each. `b` includes `find_offset`."""
    chunks = range(0, LINE_BYTES, 4 * CHUNK_BYTES)
    return [pair for byte in chunks for pair in memory.load_matrices((b ^ byte) + eight * SWIZZLE_BYTES)]


def reader(tile: Int32) -> Callable[[int], list[Uint32]]:
    """The same for code that is seldom run, and has kept no offset."""
    return functools.partial(_read_line, tile + _offset(ptx.afresh(cute.arch.lane_idx())))


def multiply(
    number: Number, rows: list[list[Uint32]], pairs: list[Uint32], sums: list[Float32] | None = None
) -> list[Float32]:
    """`sums` plus the thread's upper and lower row times its `pairs` of 8 tokens."""
    operands = (ptx.operands(0, 4), ptx.operands(4, 4), ptx.operands(8, 2), ptx.operands(10, 4))
    mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{number.name}.{number.name}.f32 {', '.join(operands)};"
    sums = sums or [Float32(0)] * SUMS
    for pair in range(0, len(pairs), 2):
        a = [row[pair + index] for index in (0, 1) for row in rows]
        sums = ptx.fetch([Float32] * SUMS, mma, *a, *pairs[pair : pair + 2], *sums)
    return sums


def add(number: Number, acc: cute.Tensor, eight: int, rows: list[list[Uint32]], pairs: list[Uint32]) -> None:
    """To the accumulators of the `eight`-th 8 tokens."""
    own = range(eight * SUMS, (eight + 1) * SUMS)
    for index, total in zip(own, multiply(number, rows, pairs, [acc[index] for index in own]), strict=True):
        acc[index] = total


def multiply_registers(
    number: Number, acc: cute.Tensor, rows: list[list[Uint32]], b: Int32, accumulate: bool = True
) -> None:
    """`wgmma.multiply_registers`, but done on return."""
    if not accumulate:
        acc.fill(0.0)
    for eight in range(cute.size(acc) // SUMS):
        add(number, acc, eight, rows, _read_line(b, eight))


def wait(groups_in_flight: int) -> None:
    """Only the lanes' reads of shared memory are left to order."""
    cute.arch.sync_warp()
