"""Inference with block-scaled weights: a linear layer, a model converter and a checkpoint loader."""

from gemm_amax.nn._convert import quantize_model
from gemm_amax.nn._linear import BlockScaledLinear
from gemm_amax.nn._load import load_quantized

__all__ = ["BlockScaledLinear", "load_quantized", "quantize_model"]
