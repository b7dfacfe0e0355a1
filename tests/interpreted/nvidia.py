"""Three kernels of nvidia-cudnn-frontend, each compiled for the tensors at hand."""

import tempfile
from functools import cache
from pathlib import Path

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cudnn.gemm.batch_invariant._knobs import Knobs
from cudnn.gemm.batch_invariant._quantized import blockscaled, blockscaled_mx_mixed
from cudnn.gemm.cutedsl.dense.amax import dense_blockscaled_gemm_persistent_amax as amax_module
from cudnn.gemm.cutedsl.dense.srelu import dense_blockscaled_gemm_persistent_srelu_quant as srelu_module
from cutlass import Constexpr, Float32
from cutlass.base_dsl.compiler import DumpDir

from tests.interpreted.harness import Library, memory_of
from tests.support.oracle import E2M1, E4M3, E5M2, E8M0

TYPES = {
    torch.uint8: cutlass.Uint8,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.float32: Float32,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    E4M3: cutlass.Float8E4M3FN,
    E5M2: cutlass.Float8E5M2,
    E2M1: cutlass.Float4E2M1FN,
    E8M0: cutlass.Float8E8M0FNU,
}
CLUSTERS = 1  # so that one cluster takes every tile


def describe(tensor):
    """Type, shape and strides, counting elements where torch counts bytes of packed fp4."""
    shape, strides = tuple(tensor.shape), tensor.stride()
    if tensor.dtype == E2M1:
        shape, strides = (shape[0], 2 * shape[1], shape[2]), (2 * strides[0], 1, 2 * strides[2])
    return TYPES[tensor.dtype], shape, strides


def as_tensors(addresses, layouts):
    return [
        cute.make_tensor(
            cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16),
            cute.make_layout(shape, stride=strides),
        )
        for address, (dtype, shape, strides) in zip(addresses, layouts, strict=True)
    ]


@cute.jit
def launch(kernel: Constexpr, layouts: Constexpr, addresses: tuple, stream: CUstream):
    tensors = as_tensors(addresses, layouts)
    if cutlass.const_expr(isinstance(kernel, srelu_module.Sm100BlockScaledPersistentDenseGemmKernel)):
        kernel(*tensors, None, None, Float32(1), CLUSTERS, stream)
    else:
        kernel(*tensors, CLUSTERS, stream)


@cache
def library(layouts, block, tile, cluster):
    if tile[0] == 256:
        kernel = srelu_module.Sm100BlockScaledPersistentDenseGemmKernel(block, tile, cluster, False)
    else:
        kernel = amax_module.Sm100BlockScaledPersistentDenseGemmKernel(block, tile, cluster)
    return build(kernel, layouts)


def build(kernel, layouts, launch=launch, arch="sm_100a"):
    addresses = tuple(cutlass.Int64(0) for _ in layouts)
    with tempfile.TemporaryDirectory() as folder:
        options = (cute.EnableTVMFFI, cute.GPUArch(arch), cute.KeepPTX, DumpDir(folder))
        compiled = cute.compile[options](launch, kernel, layouts, addresses, cute.runtime.make_fake_stream())
        host_object = Path(folder) / "kernel.o"
        compiled.export_to_c(str(host_object), "with_pointers", export_only_tvm_ffi_symbols=True)
        return Library(host_object, next(Path(folder).glob("*.ptx")))


def run(problem, tile, cluster, seed, relaxed):
    """GEMM + amax for a tile of 128 rows. That kernel refuses 256, so those go to GEMM + squared ReLU.

    The latter writes the plain product to C too. Its activation is left as the identity.
    """
    tensors = problem.tensors
    if tile[0] == 256:
        row_factors = torch.ones(problem.case.l, 1, problem.case.m).permute(2, 1, 0)
        tensors = (*tensors[:5], torch.empty_like(problem.c), row_factors, problem.amax.view(1))
    built = library(tuple(map(describe, tensors)), problem.format.block, tile, cluster)
    return interpret(built, tensors, seed, relaxed)


def run_mixed(tokens, weights, tile, is_swapped, seed, relaxed):
    """MXFP8 × MXFP4, from two `BlockScaledTensor`s. Returns C and the trace."""
    c = torch.full((tokens.shape[0], weights.shape[0]), torch.nan, dtype=torch.bfloat16)
    elements = [tokens._elements.view(E4M3), weights._elements.view(torch.uint8)]
    scales = [each._blocked_scales.view(torch.uint8) for each in (tokens, weights)]
    order, plans = (-1, blockscaled_mx_mixed.SWAPPED_PLANS) if is_swapped else (1, blockscaled_mx_mixed.PLANS)
    a, b, out = (each[None].permute(1, 2, 0) for each in (*elements[::order], c.T if is_swapped else c))
    knobs = Knobs(tile, (tile[0] // 128, 1), use_2cta_instrs=tile[0] == 256, swap_ab=is_swapped)
    kernel = blockscaled.BlockScaledGemm(knobs, "mxfp4w8a", "bf16", plan_cls=plans["mxfp4w8a"])
    tensors = (a, b, *scales[::order], out)
    return c, interpret(build(kernel, tuple(map(describe, tensors))), tensors, seed, relaxed)


def interpret(built, tensors, seed, relaxed):
    with built.runtime.interpreting(built.ptx, memory_of(tensors), seed, relaxed) as traces:
        built.kernel.launch(tuple(tensor.data_ptr() for tensor in tensors), 0)
    return traces[0]
