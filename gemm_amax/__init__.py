"""Block-scaled GEMM (MXFP8, MXFP4, NVFP4) with a fused amax."""

from gemm_amax import float8, fp8_gemm, mxfp, nn
from gemm_amax._capabilities import capabilities
from gemm_amax._gemm import gemm
from gemm_amax._operators import GemmAmax, GemmAmaxSm90, GemmAmaxSm100
from gemm_amax._scales import from_blocked, to_blocked
from gemm_amax._tensor import BlockScaledTensor, quantize
from gemm_amax._wrappers import gemm_amax_wrapper, gemm_amax_wrapper_sm100

__all__ = [
    "BlockScaledTensor",
    "GemmAmax",
    "GemmAmaxSm90",
    "GemmAmaxSm100",
    "capabilities",
    "float8",
    "fp8_gemm",
    "from_blocked",
    "gemm",
    "gemm_amax_wrapper",
    "gemm_amax_wrapper_sm100",
    "mxfp",
    "nn",
    "quantize",
    "to_blocked",
]
