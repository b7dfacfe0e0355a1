"""Give each tile of the table its own atoms of the tokens' scales.

A group starts at any row, but tensor memory takes whole atoms. So the scales of entry i move to the rows
from i × `tile_lines` on. A warp makes one atom, and a lane one line of it: a word from each of four rows.
"""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, ceil_div
from gemm_amax_kernels.config.passes import RealignConfig
from gemm_amax_kernels.config.schedulers import Groups
from gemm_amax_kernels.passes import launching
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.grouped import table as tables

WARPS = 8


@cute.jit
def launch(
    config: Constexpr[RealignConfig],
    scales: cute.Pointer,
    table: cute.Pointer,
    realigned: cute.Pointer,
    groups: Groups,
    blocks: Int32,
    most_atoms: Int32,
    stream: CUstream,
) -> None:
    kernel(scales.toint(), table.toint(), realigned.toint(), groups, blocks).launch(
        **launching.early(ceil_div(most_atoms, WARPS), 32 * WARPS), stream=stream
    )


@cute.kernel
def kernel(scales: Int64, table: Int64, realigned: Int64, groups: Groups, blocks: Int32) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    atom, lane = cute.arch.block_idx()[0] * WARPS + (cute.arch.thread_idx()[0] >> 5), cute.arch.lane_idx()
    atom_row, along_k = scheduler.divide(atom, ceil_div(blocks, ATOM_BLOCKS))
    entry, start = scheduler.divide(atom_row * ATOM_ROWS, groups.tile_lines)
    if entry < tables.count(table):
        _, first, end = tables.find(table, entry)
        line = gather_line(scales, groups.rows, blocks, first + start + lane, end, along_k * ATOM_BLOCKS)
        memory.store("global", realigned + Int64(atom) * ATOM_BYTES + lane * CHUNK_BYTES, line, CHUNK_BYTES)


def gather_line(
    scales: Int64, rows: Int32, blocks: Int32, first: Int32, end: Int32, block: Int32
) -> list[Uint32]:
    line = []
    for row in (first + later for later in range(0, ATOM_ROWS, 32)):
        address = memory.scale_address(scales, rows, blocks, row, block, Int32(0))
        line += memory.load("global", address, ATOM_BLOCKS, when=row < end)
    return line
