"""`rewrite` for A and B in one launch, which spares the GPU a wait between them."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.config.rows import BothConfig, Job, Spread
from gemm_amax_kernels.passes import rewrite


@cute.jit
def launch(
    config: Constexpr[BothConfig],
    a: Job,
    b: Job,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    spread: Spread,
    stream: CUstream,
) -> None:
    b_ctas = rewrite.count_ctas(b, spread)
    kernel(config, a, b, b_ctas, amax_word.toint(), fresh_amax, spread).launch(
        **rewrite.launch_options(b_ctas + rewrite.count_ctas(a, spread), spread), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[BothConfig],
    a: Job,
    b: Job,
    b_ctas: Int32,
    amax_word: Int64,
    fresh_amax: Int32,
    spread: Spread,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cta = cute.arch.block_idx()[0]
    if cta < b_ctas:
        rewrite.rewrite(config.b, b, cta, spread, (amax_word, fresh_amax))
    else:
        rewrite.rewrite(config.a, a, cta - b_ctas, spread)
