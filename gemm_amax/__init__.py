"""Block-scaled GEMM (MXFP8, MXFP4, NVFP4) with a fused amax."""

from gemm_amax import float8, fp8_gemm, mxfp, nn
from gemm_amax._api.activation import Gated
from gemm_amax._api.capabilities import capabilities
from gemm_amax._api.gemm import gemm, grouped_gemm
from gemm_amax._api.operators import GemmAmax, GemmAmaxSm90, GemmAmaxSm100
from gemm_amax._api.quantize import quantize
from gemm_amax._api.wrappers import gemm_amax_wrapper, gemm_amax_wrapper_sm100
from gemm_amax._core.layouts import from_blocked, to_blocked
from gemm_amax._tensor.joining import cat, interleave, stack
from gemm_amax._tensor.tensor import BlockScaledTensor

__version__ = "0.3.0"

__all__ = [
    "BlockScaledTensor",
    "Gated",
    "GemmAmax",
    "GemmAmaxSm90",
    "GemmAmaxSm100",
    "capabilities",
    "cat",
    "float8",
    "fp8_gemm",
    "from_blocked",
    "gemm",
    "gemm_amax_wrapper",
    "gemm_amax_wrapper_sm100",
    "grouped_gemm",
    "interleave",
    "mxfp",
    "nn",
    "quantize",
    "stack",
    "to_blocked",
]
