"""The other ways to get this product. All of them write bfloat16."""

import torch
import torch.nn.functional as F

from benchmarks.harness import Absent, Contender
from benchmarks.operands import MXFP4, Operand, operator_inputs
from benchmarks.oracle import Product

CUBLAS_BF16 = "cuBLAS bfloat16"
COMPOSED = "composed"
SCALED_MM = "torch._scaled_mm"
PER_TENSOR_FP8 = "cuBLASLt FP8, per tensor"
CUBLASLT = "cuBLASLt block-scaled"
CUDNN_FRONTEND = "cudnn-frontend"
GROUPED_MM = "bfloat16 grouped_mm"


def cublas_bf16(a: Operand, b: Operand, product: Product) -> Contender:
    """The same values, decoded beforehand. No amax."""
    left, right = a.values, b.values.T
    return Contender(CUBLAS_BF16, lambda: torch.mm(left, right), product.check_c)


def why_no_grouped_mm() -> str | None:
    return None if hasattr(F, "grouped_mm") else "this torch lacks torch.nn.functional.grouped_mm"


def composed(a: Operand, b: Operand, product: Product) -> Contender | Absent:
    """The whole job from stock parts: Triton decodes each operand, then cuBLAS, then a max-abs pass."""
    try:
        from benchmarks.triton_decode import decode
    except ImportError as error:
        return Absent(COMPOSED, str(error))

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        c = torch.mm(decode(a), decode(b).T)
        return c, torch.linalg.vector_norm(c, ord=torch.inf)

    return Contender(COMPOSED, run, product.check_c_and_amax)


def per_tensor_fp8(a: Operand, b: Operand, name: str = SCALED_MM) -> Contender:
    """The fp8 elements with one scale for each tensor, in place of their block scales. No amax."""
    left, right = a.elements, b.elements.T
    one = torch.ones((), device=left.device)
    return Contender(
        name,
        lambda: torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16),
        Product(a.elements.float(), b.elements.float()).check_c,
    )


def cublaslt_block_scaled(a: Operand, b: Operand, product: Product) -> Contender | Absent:
    """Blackwell only. No amax."""
    left, right = a.elements, b.element_bytes.T.view(b.format.element_dtype)
    sfa, sfb = a.flat_scales, b.flat_scales
    if a.format != MXFP4:
        return Contender(
            CUBLASLT,
            lambda: torch._scaled_mm(left, right, sfa, sfb, out_dtype=torch.bfloat16),
            product.check_c,
        )
    if not hasattr(F, "scaled_mm"):
        return Absent(CUBLASLT, "MXFP4 needs torch.nn.functional.scaled_mm, which this torch lacks")
    recipe, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    return Contender(
        CUBLASLT,
        lambda: F.scaled_mm(
            left, right, sfa, recipe, sfb, recipe, swizzle, swizzle, output_dtype=torch.bfloat16
        ),
        product.check_c,
    )


def cudnn_frontend(a: Operand, b: Operand, product: Product) -> Contender | Absent:
    """Blackwell only. Its wrapper has no heuristic, and runs with its default tile and cluster."""
    try:
        from cudnn import gemm_amax_wrapper_sm100
    except ImportError as error:
        return Absent(CUDNN_FRONTEND, str(error))
    inputs = operator_inputs(a, b)
    return Contender(
        CUDNN_FRONTEND,
        lambda: gemm_amax_wrapper_sm100(*inputs, c_dtype=torch.bfloat16, sf_vec_size=a.format.block),
        product.check_c_and_amax,
    )
