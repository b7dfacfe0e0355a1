"""Hopper's warpgroup MMA: 64 rows × `n` columns, and 32 bytes of K to an instruction.

A warp holds 16 rows of the result. Of every 8 columns, lane i has columns 2·(i % 4) and the next, in rows
i // 4 and i // 4 + 8. They are four consecutive accumulators, the upper row's pair first.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from gemm_amax_kernels.arch.memory import LINE_BYTES, SWIZZLE_BYTES
from gemm_amax_kernels.config.formats import BF16, E4M3, F16, Number

ROWS, K_BYTES, MOST_COLUMNS = 64, 32, 256
K_BLOCKS_PER_LINE = LINE_BYTES // K_BYTES
_TYPES = {BF16: cutlass.BFloat16, F16: cutlass.Float16, E4M3: cutlass.Float8E4M3FN}


def offset(index: int) -> tuple[int, int]:
    """The row and column of an accumulator, relative to the thread's first."""
    return 8 * (index // 2 % 2), 8 * (index // 4) + index % 2


def first_of_thread() -> tuple[Int32, Int32]:
    lane = cute.arch.lane_idx()
    return lane >> 2, 2 * (lane & 3)


def _mma(number: Number, n: int, a_source: Any = warpgroup.OperandSource.SMEM) -> cute.TiledMma:
    kind = _TYPES[number]
    shape = ((ROWS, n, K_BYTES * 8 // number.bits), a_source, OperandMajorMode.K, OperandMajorMode.K)
    if number.bits == 8:
        return cute.make_tiled_mma(warpgroup.MmaF8Op(kind, kind, Float32, *shape))
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(kind, Float32, *shape))


def accumulators(n: int) -> cute.Tensor:
    """More than one MMA has are for `multiply_registers`, which can take them in parts."""
    if n > MOST_COLUMNS:
        return cute.make_rmem_tensor(n // 2, Float32)
    return cute.make_rmem_tensor(_mma(BF16, n).partition_shape_C((ROWS, n)), Float32)


def _tile(number: Number, address: Int32, rows: int) -> cute.Tensor:
    """A tile as TMA left it: one swizzled line for each row."""
    k = LINE_BYTES * 8 // number.bits
    pointer = cute.make_ptr(_TYPES[number], address, cutlass.AddressSpace.smem, assumed_align=SWIZZLE_BYTES)
    pointer = cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3))
    return cute.make_tensor(pointer, cute.make_layout((rows, k), stride=(k, 1)))


def _b_descriptors(mma: cute.TiledMma, number: Number, address: Int32, n: int) -> cute.Tensor:
    return mma.make_fragment_B(mma.get_slice(0).partition_B(_tile(number, address, n)))


def _moved(descriptors: cute.Tensor, chunks: Int32) -> cute.Tensor:
    """A descriptor counts its address in chunks, with 14 bits."""
    anywhere = cute.append(descriptors.layout, cute.make_layout(2**14))
    return cute.make_tensor(descriptors.iterator, anywhere)[None, None, None, chunks]


def multiply_shared(
    number: Number, acc: cute.Tensor, a: Int32, b: Int32, accumulate: Any, chunks_on: tuple | None = None
) -> None:
    """Start acc (+)= a·bᵀ over one line of K, as one group.

    Tiles that lie `chunks_on` from fixed addresses take fewer instructions to describe than new ones.
    """
    n = 2 * cute.size(acc)
    mma = _mma(number, n)
    a_descriptors = mma.make_fragment_A(mma.get_slice(0).partition_A(_tile(number, a, ROWS)))
    b_descriptors = _b_descriptors(mma, number, b, n)
    if chunks_on is not None:
        a_descriptors, b_descriptors = map(_moved, (a_descriptors, b_descriptors), chunks_on)
    warpgroup.fence()
    for k_block in range(K_BLOCKS_PER_LINE):
        mma.set(warpgroup.Field.ACCUMULATE, accumulate if k_block == 0 else True)
        cute.gemm(mma, acc, a_descriptors[None, None, k_block], b_descriptors[None, None, k_block], acc)
    warpgroup.commit_group()


def multiply_registers(
    number: Number,
    acc: cute.Tensor,
    rows: list[list[Uint32]],
    b: Int32,
    accumulate: bool = True,
    at_once: int = MOST_COLUMNS,
    chunks_on: Int32 | None = None,
) -> None:
    """The same with `a` in registers: the thread's upper and lower row, as words.

    Word j of lane i is the row's word 4j + i % 4. An MMA takes up to `at_once` columns.
    """
    n, parts = 2 * cute.size(acc), []
    for first in range(0, n, at_once):
        count = min(at_once, n - first)
        mma = _mma(number, count, warpgroup.OperandSource.RMEM)
        sums = cute.make_tensor(acc.iterator + first // 2, mma.partition_shape_C((ROWS, count)))
        b_descriptors = _b_descriptors(mma, number, b + first * LINE_BYTES, count)
        parts.append((mma, sums, b_descriptors if chunks_on is None else _moved(b_descriptors, chunks_on)))
    a = cute.make_rmem_tensor(mma.partition_shape_A((ROWS, LINE_BYTES * 8 // number.bits)), _TYPES[number])
    words = cute.recast_tensor(a, Uint32)
    for index in range(cute.size(words)):
        words[index] = rows[index % 2][index // 2]
    warpgroup.fence()
    for k_block in range(K_BLOCKS_PER_LINE):
        for mma, sums, b_descriptors in parts:
            mma.set(warpgroup.Field.ACCUMULATE, accumulate or k_block > 0)
            cute.gemm(mma, sums, a[None, None, k_block], b_descriptors[None, None, k_block], sums)
    warpgroup.commit_group()


def wait(groups_in_flight: int) -> None:
    warpgroup.wait_group(groups_in_flight)


def extend(sums: cute.Tensor, acc: cute.Tensor) -> None:
    """Into more accumulators. Zeros in the rest would be set early, and take the main loop's registers."""
    for index in range(cute.size(acc)):
        acc[index] = sums[min(index, cute.size(sums) - 1)]
