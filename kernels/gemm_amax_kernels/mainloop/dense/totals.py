"""The float32 totals to which the FP8 main loops add each k-tile's sums.

Even and odd registers are in two banks, and an addition is quicker if it reads from both. ptxas does not see
to that. But the words of a wide load go to consecutive registers, as wgmma's sums do. So a load whose
neighbouring words are swapped puts each total in the other bank, even if it never runs.

It is quicker still if one addition writes to one bank, and the next to the other. ptxas would rather finish
with one factor before it starts on the next, which frees a register. So the factors are made to seem needed
afterwards. On an H100 the first of these gains 5%, and the second 3%.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Uint32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES


@cute.jit
def clear(totals: cute.Tensor, never: Boolean) -> None:
    """The compiler must not know that `never` is false."""
    totals.fill(0.0)
    if never:
        _load_swapped(totals)


@cute.jit
def keep(factors: list[Float32], never: Boolean) -> None:
    if never:
        _store(factors)


def _store(factors: list[Float32]) -> None:
    """Apart, or ptxas would put them in consecutive registers for one wide store."""
    for index, factor in enumerate(factors):
        memory.store("shared", memory.shared_base() + 8 * index, [factor.bitcast(Uint32)], 4)


def _load_swapped(totals: cute.Tensor) -> None:
    for start in range(0, cute.size(totals), 4):
        for later, word in enumerate(memory.load("shared", memory.shared_base() + 4 * start, CHUNK_BYTES)):
            totals[start + later ^ 1] = word.bitcast(Float32)
