"""Clear amax for a product that has no other launch. A memset would keep it from starting early."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int64, Uint32

from gemm_amax_kernels.common import memory
from gemm_amax_kernels.ragged.config import ClearConfig


@cute.jit
def launch(config: Constexpr[ClearConfig], amax_word: cute.Pointer, stream: CUstream) -> None:
    kernel(amax_word.toint()).launch(
        grid=(1, 1, 1), block=(32, 1, 1), preferred_smem_carveout=100, stream=stream, use_pdl=True
    )


@cute.kernel
def kernel(amax_word: Int64) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    memory.store("global", amax_word, [Uint32(0)], 4, when=cute.arch.lane_idx() == 0)
