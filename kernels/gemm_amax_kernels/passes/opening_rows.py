"""With the pass of the wide kernel.

It starts at the last row. What the kernel before wrote last is still in L2, and so will be what the product
reads first.
"""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.config.grouped import Groups
from gemm_amax_kernels.config.passes import OpeningConfig
from gemm_amax_kernels.config.rows import Job, Spread
from gemm_amax_kernels.passes import rewrite
from gemm_amax_kernels.scheduler.grouped import table as tables


@cute.jit
def launch(
    config: Constexpr[OpeningConfig],
    job: Job,
    spread: Spread,
    ends: cute.Pointer,
    table: cute.Pointer,
    amax_word: cute.Pointer,
    groups: Groups,
    stream: CUstream,
) -> None:
    ctas = rewrite.count_ctas(job, spread)
    kernel(config, job, spread, ctas, ends.toint(), table.toint(), amax_word.toint(), groups).launch(
        **rewrite.launch_options(ctas + 1, spread), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[OpeningConfig],
    job: Job,
    spread: Spread,
    ctas: Int32,
    ends: Int64,
    table: Int64,
    amax_word: Int64,
    groups: Groups,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cta, (thread, place, _) = cute.arch.block_idx()[0], cute.arch.thread_idx()
    if cta > 0:
        rewrite.rewrite(config.tokens, job, ctas - cta, spread)
    elif (thread < 32) & (place == 0):
        tables.warm(ends, groups)
        cute.arch.griddepcontrol_wait()
        tables.fill(ends, table, amax_word, groups)
