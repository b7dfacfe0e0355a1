"""The `quantization_config` with which compressed-tensors reads a saved model."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gemm_amax.nn import _dense
from gemm_amax.nn._frozen import FrozenWeights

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

# transformers 5.27 drops the global scales of NVFP4 experts, and computes nonsense with no error. It takes
# their format from the first pattern that has the word. This one matches no layer, and makes it raise.
_STOP_TRANSFORMERS = "re:^transformers misreads NVFP4 experts, so load them with gemm_amax.hf$"

# From a module's name to the names that readers may know it by.
Names = Callable[[str], list[str]]


def describe(model: nn.Module, schemes: Mapping[str, str], names: Names) -> dict[str, Any]:
    """It tells of weights alone. Its NVFP4 activations would need calibrated scales, and ours have none."""
    targets: dict[str, dict[str, None]] = defaultdict(dict)
    modules = dict(model.named_modules(remove_duplicate=False))
    for layer, scheme in schemes.items():
        targets[scheme] |= dict.fromkeys(
            name if layer in modules else _any_expert(name) for name in names(layer)
        )
    groups = [
        _group(scheme, list(own) if len(targets) > 1 else ["Linear"]) for scheme, own in targets.items()
    ]
    formats = {group["format"] for group in groups}
    if any(scheme == "nvfp4" and layer not in modules for layer, scheme in schemes.items()):
        groups.insert(0, _group("nvfp4", [_STOP_TRANSFORMERS]) | {"format": "pack-quantized"})
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [each for name, module in modules.items() for each in _ignored(name, module, names)],
    }


def _group(scheme: str, targets: list[str]) -> dict[str, Any]:
    format, weights = _SCHEMES[scheme]
    weights = {"type": "float", "symmetric": True, "dynamic": False, **weights}
    return {"targets": targets, "format": format, "weights": weights, "input_activations": None}


def _any_expert(name: str) -> str:
    experts, _, projection = name.rsplit(".", 2)
    return rf"re:{re.escape(experts)}\.\d+\.{re.escape(projection)}$"


def _ignored(name: str, module: nn.Module, names: Names) -> list[str]:
    """Whatever a reader may build as a Linear, such as a router, and that is dense here."""
    if isinstance(module, FrozenWeights | nn.Embedding):
        return []
    if _dense.is_experts(module):
        return [rf"re:{re.escape(each)}\." for each in names(name)]
    weight = getattr(module, "weight", None)
    return names(name) if isinstance(module, nn.Linear) or getattr(weight, "ndim", 0) == 2 else []
