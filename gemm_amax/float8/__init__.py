"""Training with 8-bit products: torchao.float8's calls and recipes, and an MXFP8 recipe."""

from gemm_amax.float8._config import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    Float8TypeConfig,
    ScalingGranularity,
    ScalingType,
)
from gemm_amax.float8._convert import convert_to_float8_training
from gemm_amax.float8._linear import Float8Linear

__all__ = [
    "CastConfig",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "Float8TypeConfig",
    "ScalingGranularity",
    "ScalingType",
    "convert_to_float8_training",
]
