"""Copy both operands' scales, with zeros for the blocks past K. It also prepares amax.

An fp4 instruction spans several blocks. If K ends inside one, it reads scale padding, and zero times a NaN
there would reach C. The two copies follow each other, and each warp has one atom of them.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.arch.memory import CHUNK_BYTES
from gemm_amax_kernels.config.formats import ATOM_BLOCKS, ATOM_BYTES, ceil_div
from gemm_amax_kernels.config.passes import PaddingConfig
from gemm_amax_kernels.config.tcgen05 import Atoms
from gemm_amax_kernels.epilogue import amax
from gemm_amax_kernels.passes import launching
from gemm_amax_kernels.scheduler import static as scheduler

WARPS = 8


@cute.jit
def launch(
    config: Constexpr[PaddingConfig],
    sfa: cute.Pointer,
    sfb: cute.Pointer,
    copies: cute.Pointer,
    amax_word: cute.Pointer,
    is_fresh: Int32,
    atoms: Atoms,
    stream: CUstream,
) -> None:
    kernel(sfa.toint(), sfb.toint(), copies.toint(), amax_word.toint(), is_fresh, atoms).launch(
        **launching.early(ceil_div(atoms.of_a + atoms.of_b, WARPS), 32 * WARPS), stream=stream
    )


@cute.kernel
def kernel(sfa: Int64, sfb: Int64, copies: Int64, amax_word: Int64, is_fresh: Int32, atoms: Atoms) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    amax.prepare(amax_word, is_fresh)
    atom = cute.arch.block_idx()[0] * WARPS + (cute.arch.thread_idx()[0] >> 5)
    if atom < atoms.of_a + atoms.of_b:
        offset = Int64(atom) * ATOM_BYTES + cute.arch.lane_idx() * CHUNK_BYTES
        source = ptx.select(atom < atoms.of_a, sfa, sfb - Int64(atoms.of_a) * ATOM_BYTES)
        _, along_k = scheduler.divide(atom, ceil_div(atoms.blocks, ATOM_BLOCKS))
        past_k = cutlass.max((along_k + 1) * ATOM_BLOCKS - atoms.blocks, 0)  # the high bytes of a row's word
        kept = Uint32(0xFFFFFFFF) >> Uint32(8 * past_k)
        words = and_each(memory.load("global", source + offset, CHUNK_BYTES), kept)
        memory.store("global", copies + offset, words, CHUNK_BYTES)


def and_each(words: list[Uint32], mask: Uint32) -> list[Uint32]:
    return [word & mask for word in words]
