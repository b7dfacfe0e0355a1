"""Inference with block-scaled weights: linear layers, experts, a model converter and a checkpoint loader."""

from gemm_amax._checkpoint.load import load_quantized
from gemm_amax.nn._convert import quantize_model
from gemm_amax.nn._experts import BlockScaledExperts
from gemm_amax.nn._linear import BlockScaledLinear

__all__ = ["BlockScaledExperts", "BlockScaledLinear", "load_quantized", "quantize_model"]
