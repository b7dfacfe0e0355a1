"""The warp-level MMA, 8 tokens at a time. Its operands and sums lie in registers as wgmma's do.

Hopper uses it for its narrowest tile. A wgmma with its first operand in registers holds up its warp for some
15 cycles however narrow it is, and the decoding needs those cycles.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.config.formats import Number

_SUMS = 4  # of a thread, for 8 tokens


def accumulators(n: int) -> cute.Tensor:
    return cute.make_rmem_tensor(n // 8 * _SUMS, Float32)


def find_offset() -> Int32:
    """Of the lane's first chunk in a line of 8 tokens. Through a shuffle, so it is worked out once."""
    lane = cute.arch.lane_idx()
    return cute.arch.shuffle_sync(memory.swizzled(lane & 7, (lane >> 3) * CHUNK_BYTES), lane)


def multiply_registers(number: Number, acc: cute.Tensor, rows: list[list[Uint32]], b: Int32) -> None:
    """`wgmma.multiply_registers`, but done on return. `b` includes `find_offset`."""
    for eight in range(cute.size(acc) // _SUMS):
        _multiply(number, acc, eight * _SUMS, rows, b + eight * SWIZZLE_BYTES if eight else b)


def _multiply(number: Number, acc: cute.Tensor, first: int, rows: list[list[Uint32]], b: Int32) -> None:
    operands = (ptx.operands(0, 4), ptx.operands(4, 4), ptx.operands(8, 2), ptx.operands(10, 4))
    mma = f"mma.sync.aligned.m16n8k16.row.col.f32.{number.name}.{number.name}.f32 {', '.join(operands)};"
    pairs = []
    for byte in range(0, LINE_BYTES, 4 * CHUNK_BYTES):
        pairs += memory.load_matrices(b ^ byte)
    sums = [acc[first + index] for index in range(_SUMS)]
    for pair in range(0, len(pairs), 2):
        a = [row[pair + index] for index in (0, 1) for row in rows]
        sums = ptx.fetch([Float32] * _SUMS, mma, *a, *pairs[pair : pair + 2], *sums)
    for index, total in enumerate(sums):
        acc[first + index] = total


def wait(groups_in_flight: int) -> None:
    """Only the lanes' reads of shared memory are left to order."""
    cute.arch.sync_warp()
