"""A small kernel that leans on what the DSL's versions do differently."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx


@cute.jit
def launch(config: Constexpr, words: Int64, stream: CUstream) -> None:
    kernel(words).launch(grid=(1, 1, 1), block=(32, 1, 1), preferred_smem_carveout=25, stream=stream)


@cute.kernel
def kernel(words: Int64) -> None:
    """Stores four functions of the fifth word in the first four."""
    (word,) = memory.load("global", words + 16, 4)
    ptx.compute(Uint32, "clz.b32 $0, $1;", word)
    ptx.fetch([Uint32], "add.u32 $0, $1, 12345;", word)
    results = [
        ptx.select(word != 0, word, Uint32(0)) >> 28,
        Uint32(ptx.select(word != 0, Int32(word), Int32(0)) >> 28),
        ptx.select(word != 0, Float32(1), Float32(0)).bitcast(Uint32),
        ptx.compute(Uint32, "shl.b32 $0, $1, 1;", word),
    ]
    memory.store("global", words, results, 16, when=cute.arch.lane_idx() == 0)
