"""`rows` for A and B in one launch, which spares the GPU a wait between them."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32

from gemm_amax_kernels.config.rows import BothConfig, RowsArguments, Spread
from gemm_amax_kernels.passes import rows
from gemm_amax_kernels.passes.launching import Amax


@cute.jit
def launch(
    config: Constexpr[BothConfig],
    a: RowsArguments,
    b: RowsArguments,
    amax_word: cute.Pointer,
    fresh_amax: Int32,
    spread: Spread,
    stream: CUstream,
) -> None:
    b_ctas = rows.count_ctas(b, spread)
    kernel(config, a, b, b_ctas, Amax(amax_word.toint(), fresh_amax), spread).launch(
        **rows.launch_options(b_ctas + rows.count_ctas(a, spread), spread), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[BothConfig],
    a: RowsArguments,
    b: RowsArguments,
    b_ctas: Int32,
    prepared: Amax,
    spread: Spread,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cta = cute.arch.block_idx()[0]
    if cta < b_ctas:
        rows.rewrite(config.b, b, cta, spread, prepared)
    else:
        rows.rewrite(config.a, a, cta - b_ctas, spread)
