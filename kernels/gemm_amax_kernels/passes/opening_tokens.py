"""With the pass of the streaming kernel."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int64

from gemm_amax_kernels.config.arguments import Layout, Sizes
from gemm_amax_kernels.config.grouped import Groups
from gemm_amax_kernels.config.passes import OpeningConfig
from gemm_amax_kernels.passes import tokens as rewriting
from gemm_amax_kernels.scheduler.grouped import table as tables


@cute.jit
def launch(
    config: Constexpr[OpeningConfig],
    a: cute.Pointer,
    sfa: cute.Pointer,
    tokens: cute.Pointer,
    sizes: Sizes,
    layout: Layout,
    ends: cute.Pointer,
    table: cute.Pointer,
    amax_word: cute.Pointer,
    groups: Groups,
    stream: CUstream,
) -> None:
    source, listing = (
        (a.toint(), sfa.toint(), tokens.toint()),
        (ends.toint(), table.toint(), amax_word.toint()),
    )
    kernel(config, *source, sizes, layout, *listing, groups).launch(
        **rewriting.launch_options(rewriting.count_ctas(sizes) + 1), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[OpeningConfig],
    a: Int64,
    sfa: Int64,
    tokens: Int64,
    sizes: Sizes,
    layout: Layout,
    ends: Int64,
    table: Int64,
    amax_word: Int64,
    groups: Groups,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()
    cta = cute.arch.block_idx()[0]
    if cta > 0:
        rewriting.rewrite_run(config.tokens, a, sfa, tokens, sizes, layout, cta - 1)
    elif cute.arch.thread_idx()[0] < 32:
        tables.fill(ends, table, amax_word, groups)
