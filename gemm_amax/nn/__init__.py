"""Inference with block-scaled weights: linear layers, experts, a model converter and a checkpoint loader."""

from gemm_amax._calibrate.compare import compare_models
from gemm_amax._checkpoint.load import load_quantized
from gemm_amax.nn._budget import choose_formats
from gemm_amax.nn._convert import quantize_model
from gemm_amax.nn._experts import BlockScaledExperts
from gemm_amax.nn._linear import BlockScaledLinear
from gemm_amax.nn._restore import dequantize_model
from gemm_amax.nn._weight import BlockScaledWeight  # noqa: F401, where saved files name it

__all__ = [
    "BlockScaledExperts",
    "BlockScaledLinear",
    "choose_formats",
    "compare_models",
    "dequantize_model",
    "load_quantized",
    "quantize_model",
]
