"""The `quantization_config` with which transformers and vLLM read FP8 that has a scale for each 128×128."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from gemm_amax._checkpoint.compressed import Compressed
from gemm_amax.hf import _compressed_config
from gemm_amax.hf._compressed_config import Names
from gemm_amax.nn import _dense
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax_kernels.config.formats import FP8_BLOCK

_EXPERTS = ".experts"  # transformers replaces whatever has a name that ends so


def describe(model: Any, names: Names) -> dict[str, Any]:
    """The convention has no way to leave the activations as they are."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK.size] * 2,
        "modules_to_not_convert": _left_dense(model, names),
    }


def _left_dense(model: Any, names: Names) -> list[str]:
    """By their whole names, which is how vLLM compares them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = _compressed_config.under_any_head(model, modules, names)
    dense = [name for name, module in modules.items() if _would_be_converted(name, module)]
    return [
        *(each for name in dense for each in names(name)),
        *_compressed_config.absent_heads(model, modules),
    ]


def _would_be_converted(name: str, module: nn.Module) -> bool:
    if any(isinstance(each, FrozenWeights) for each in module.modules()):
        return False
    return name.endswith(_EXPERTS) or _dense.is_experts(module) or _compressed_config.may_be_a_linear(module)


def can_hold(model: Any, layers: Mapping[str, FrozenWeights], written: Mapping[str, Compressed]) -> bool:
    """Readers convert the layers that it does not list, and stack the scales of experts' gate and up."""
    dense = _left_dense(model, lambda name: [name])
    experts = [each for name, each in written.items() if name not in layers]
    return (
        all(each.scheme == FP8_BLOCK.name for each in written.values())
        and all(should_convert_module(name, dense) for name in layers)
        and all(name in written or name.endswith(_EXPERTS) for name in layers)
        and not any(size % FP8_BLOCK.size for each in experts for size in each.tensors["weight"].shape)
    )
