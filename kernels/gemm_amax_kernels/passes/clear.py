"""Clear amax and the count of claims, for a product that has no other launch. Either may be null.

A memset would keep the product from starting early.
"""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int64, Uint32

from gemm_amax_kernels.arch import memory, ptx
from gemm_amax_kernels.config.passes import ClearConfig
from gemm_amax_kernels.passes import launching


@cute.jit
def launch(
    config: Constexpr[ClearConfig], amax_word: cute.Pointer, claims: cute.Pointer, stream: CUstream
) -> None:
    kernel(amax_word.toint(), claims.toint()).launch(**launching.early(1, 32), stream=stream)


@cute.kernel
def kernel(amax_word: Int64, claims: Int64) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    word = ptx.select(cute.arch.lane_idx() == 0, amax_word, claims)
    memory.store("global", word, [Uint32(0)], 4, when=(cute.arch.lane_idx() < 2) & (word != 0))
