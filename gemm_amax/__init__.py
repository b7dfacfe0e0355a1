"""Block-scaled GEMM (MXFP8, MXFP4, NVFP4) with a fused amax."""

from gemm_amax._capabilities import capabilities
from gemm_amax._operators import GemmAmax, GemmAmaxSm90, GemmAmaxSm100
from gemm_amax._wrappers import gemm_amax_wrapper, gemm_amax_wrapper_sm100

__all__ = [
    "GemmAmax",
    "GemmAmaxSm90",
    "GemmAmaxSm100",
    "capabilities",
    "gemm_amax_wrapper",
    "gemm_amax_wrapper_sm100",
]
