"""Cᵀ = B·Aᵀ for a handful of tokens, where starting and ending a kernel cost as much as reading B.

    warp 0: loads, decodes and multiplies k-tiles 0, W, 2W, … ──┐
    warp 1: k-tiles 1, W + 1, … ────────────────────────────────┼──▶ shared memory ──▶ epilogue ──▶ C, amax
    …                                                           ┘

A CTA has a few weights and all of K. Operands go from global memory straight to registers, so there is no
tensor map, pipeline or cluster to set up, and one barrier in all.

The kernel before may have written B, so nothing is read until it has ended. Prefetching B into L2 meanwhile
would be safe, but is 4% slower on an H200. Only a layer's second product knows enough to load B early.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr

from gemm_amax_kernels.config.arguments import Finish, Matrix, Sizes
from gemm_amax_kernels.config.gemv import MAX_WARPS, GemvConfig
from gemm_amax_kernels.epilogue import slices
from gemm_amax_kernels.mainloop import gemv as mainloop
from gemm_amax_kernels.scheduler import sliced_k
from gemm_amax_kernels.scheduler.sliced_k import Work


@cute.jit
def launch(
    config: Constexpr[GemvConfig],
    a: Matrix,
    b: Matrix,
    finish: Finish,
    sizes: Sizes,
    work: Work,
    stream: CUstream,
) -> None:
    kernel(config, a, b, finish, sizes, work).launch(
        grid=sliced_k.grid(config, sizes, work),
        block=(32, work.slices, sliced_k.count_addends(work)),
        max_number_threads=(32 * MAX_WARPS, 1, 1),
        smem=work.slices * sliced_k.count_addends(work) * config.warp_bytes,
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kernel(
    config: Constexpr[GemvConfig], a: Matrix, b: Matrix, finish: Finish, sizes: Sizes, work: Work
) -> None:
    own = sliced_k.find_slice(config, sizes, work)
    places = mainloop.locate(config, a, b, sizes, own)
    if cutlass.const_expr(not config.is_fused):  # Among experts, the scheduler has waited if it had to.
        cute.arch.griddepcontrol_wait()
    weights = mainloop.fetch_weights(config, places, own, own.tile.k_begin)
    if cutlass.const_expr(config.is_fused):
        cute.arch.griddepcontrol_wait()
    tokens = mainloop.fetch_tokens(places, own, own.tile.k_begin)
    cute.arch.griddepcontrol_launch_dependents()
    row_scales = slices.fetch_terms(config, finish.terms, sizes, own, work)
    acc = mainloop.multiply(config, places, own, work.slices, weights, tokens)
    slices.store(config, acc, row_scales, finish, sizes, own.tile, work)
