"""The `quantization_config` with which compressed-tensors reads a saved model."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gemm_amax.nn import _dense
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax.nn._joined import joined_sets

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# By scheme: the name of its format there, and what describes its weights.
_SCHEMES: dict[str, tuple[str, dict[str, Any]]] = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": ("mxfp4-pack-quantized", {"num_bits": 4, **_MX}),
    "mxfp8": ("mxfp8-quantized", {"num_bits": 8, **_MX}),
    "fp8_tensor": ("float-quantized", {"num_bits": 8, "strategy": "tensor"}),
    "fp8_channel": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
}
# vLLM runs FP8 experts only with FP8 activations, scaled like this. Dynamic ones need no calibration.
_EXPERTS_ACTIVATIONS = {"fp8_tensor": "tensor", "fp8_channel": "token"}

# transformers 5.27 drops the global scales of NVFP4 experts, and computes nonsense with no error. It takes
# their format from the first pattern that has the word. This one matches no layer, and makes it raise.
_STOP_TRANSFORMERS = "re:^transformers misreads NVFP4 experts, so load them with gemm_amax.hf$"

# Those that a reader may add. It would take them for quantized, and a tied one would then stay empty.
_USUAL_HEADS = ("lm_head", "score", "classifier", "qa_outputs")

# From a module's name to the names that readers may know it by.
Names = Callable[[str], list[str]]


def describe(model: Any, schemes: Mapping[str, str], names: Names) -> dict[str, Any]:
    """It leaves out the layers' `activations`: in NVFP4 those would need calibrated scales."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = under_any_head(model, modules, names)
    by_class = len(set(schemes.values())) == 1 and not _may_join_fp8_and_dense(model, schemes)
    head = model.get_output_embeddings()
    targets: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    for layer, scheme in schemes.items():
        is_expert = layer not in modules
        has_activations = is_expert and scheme in _EXPERTS_ACTIVATIONS
        own = [_any_expert(name) if is_expert else name for name in names(layer)]
        if by_class and not has_activations:
            own = ["Linear"]
        if not is_expert and modules[layer] is head:  # vLLM's is no Linear, and may lie under a prefix
            own += [layer, rf"re:.*\.{re.escape(layer.rpartition('.')[2])}$"]
        targets[scheme, has_activations] |= dict.fromkeys(own)
    groups = [_group(scheme, list(own), flag) for (scheme, flag), own in targets.items()]
    formats = {group["format"] for group in groups}
    if any(scheme == "nvfp4" and layer not in modules for layer, scheme in schemes.items()):
        groups.insert(0, _group("nvfp4", [_STOP_TRANSFORMERS]) | {"format": "pack-quantized"})
    ignored = [each for name, module in modules.items() for each in _ignored(name, module, names)]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored + absent_heads(model, modules),
    }


def under_any_head(model: Any, modules: Mapping[str, nn.Module], names: Names) -> Names:
    """A reader may add a head or leave it out, and so the base model's prefix. It matches its own names."""
    prefix = model.base_model_prefix + "."

    def with_other(name: str) -> list[str]:
        other = prefix + name if model.base_model is model else name.removeprefix(prefix)
        is_free = model.base_model_prefix and other not in modules
        return list(dict.fromkeys([*names(name), *([other] if is_free else [])]))

    return with_other


def absent_heads(model: Any, modules: Mapping[str, nn.Module]) -> list[str]:
    is_quantized = isinstance(model.get_output_embeddings(), FrozenWeights)
    return [] if is_quantized else [name for name in _USUAL_HEADS if name not in modules]


def _may_join_fp8_and_dense(model: nn.Module, schemes: Mapping[str, str]) -> bool:
    """vLLM would cast the dense one to FP8, as both are called `weight`. With layers named, it raises."""
    sets = ({schemes.get(name) for name in joined} for joined in joined_sets(model))
    return any(None in each and each - {None, "nvfp4", "mxfp4"} for each in sets)


def _group(scheme: str, targets: list[str], has_activations: bool = False) -> dict[str, Any]:
    format, weights = _SCHEMES[scheme]
    weights = {"type": "float", "symmetric": True, "dynamic": False, **weights}
    activations = None
    if has_activations:
        activations = weights | {"dynamic": True, "strategy": _EXPERTS_ACTIVATIONS[scheme]}
    return {"targets": targets, "format": format, "weights": weights, "input_activations": activations}


def _any_expert(name: str) -> str:
    experts, _, projection = name.rsplit(".", 2)
    return rf"re:{re.escape(experts)}\.\d+\.{re.escape(projection)}$"


def _ignored(name: str, module: nn.Module, names: Names) -> list[str]:
    if isinstance(module, FrozenWeights):
        return []
    if _dense.is_experts(module):
        return [rf"re:{re.escape(each)}\." for each in names(name)]
    return names(name) if may_be_a_linear(module) else []


def may_be_a_linear(module: nn.Module) -> bool:
    """To a reader, as a router may."""
    is_a_matrix = getattr(getattr(module, "weight", None), "ndim", 0) == 2
    return isinstance(module, nn.Linear) or (is_a_matrix and not isinstance(module, nn.Embedding))
