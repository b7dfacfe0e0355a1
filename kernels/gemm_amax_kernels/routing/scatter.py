"""Copy each token to the rows of its choices. It is read once. Rows that are no one's stay as they are."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int64, Uint32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.routing.config import RoutingConfig, Rows
from gemm_amax_kernels.routing.rows import AT_ONCE, Copy, find_chunk, find_copies, launch_options


@cute.jit
def launch(
    config: Constexpr[RoutingConfig],
    x: cute.Pointer,
    positions: cute.Pointer,
    sorted_rows: cute.Pointer,
    rows: Rows,
    stream: CUstream,
) -> None:
    kernel(x.toint(), positions.toint(), sorted_rows.toint(), rows).launch(
        **launch_options(rows), stream=stream
    )


@cute.kernel
def kernel(x: Int64, positions: Int64, sorted_rows: Int64, rows: Rows) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    token, chunk = find_chunk(rows)
    if chunk < rows.chunks:
        words = memory.load(
            "global", x + (Int64(token) * Int64(rows.chunks) + Int64(chunk)) * CHUNK_BYTES, CHUNK_BYTES
        )
        for first in cutlass.range(0, rows.k, AT_ONCE, unroll=1):
            store(words, find_copies(positions, sorted_rows, rows, token, chunk, first))


def store(words: list[Uint32], copies: list[Copy]) -> None:
    for copy in copies:
        memory.store("global", copy.address, words, CHUNK_BYTES, when=copy.is_here)
