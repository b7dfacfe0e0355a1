"""What the kernels on rows share. A thread has one token, and one chunk of each of its sorted rows."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.routing.config import THREADS, Rows
from gemm_amax_kernels.scheduler import static as scheduler

AT_ONCE = 8  # choices whose loads are in flight together


class Copy(NamedTuple):
    """One choice, and the thread's chunk of its row."""

    choice: Int64
    address: Int64
    is_here: Boolean


def launch_options(rows: Rows, least_ctas: Int32 | int = 1) -> dict[str, Any]:
    grid = (cutlass.max(rows.tokens * ceil_div(rows.chunks, THREADS), least_ctas), 1, 1)
    return {"grid": grid, "block": (THREADS, 1, 1), "preferred_smem_carveout": 100, "use_pdl": True}


def find_chunk(rows: Rows) -> tuple[Int32, Int32]:
    """The token, and the chunk, which may lie past the end of the row."""
    token, part = scheduler.divide(cute.arch.block_idx()[0], ceil_div(rows.chunks, THREADS))
    return token, part * THREADS + cute.arch.thread_idx()[0]


def find_copies(
    positions: Int64, sorted_rows: Int64, rows: Rows, token: Int32, chunk: Int32, first: Int32
) -> list[Copy]:
    """Past L1, which may hold an earlier layer's positions until the CTA has waited."""
    copies = []
    for nth in (first + later for later in range(AT_ONCE)):
        choice = Int64(token * rows.k + nth)
        position = Int32(memory.load("global.cg", positions + choice * 4, 4, when=nth < rows.k)[0])
        address = sorted_rows + (Int64(position) * Int64(rows.chunks) + Int64(chunk)) * CHUNK_BYTES
        copies.append(
            Copy(choice, address, (nth < rows.k) & (Uint32(position) < Uint32(rows.tokens * rows.k)))
        )
    return copies
