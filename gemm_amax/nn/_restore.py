"""Turning a model's layers back into the dense modules that they replaced."""

from typing import Any

import torch
from torch import nn

from api_base import checks, torch_compat
from gemm_amax._api.arguments import WIDE_DTYPES
from gemm_amax.nn import _adapters, _dense, _guard
from gemm_amax.nn._convert import _adapter_for
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax.nn._model_experts import halved
from gemm_amax.nn._origin import Origin

# What a layer has beside its tensors. A dense module that has one of these brings its own.
_SETTINGS = (
    *("_call", "_origin", "_hf_quantized_needs_local_tp", "activations", "precision", "activation"),
    *("in_features", "out_features", "num_experts", "hidden_size", "intermediate_size"),
)


def dequantize_model(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Turn every layer into the model's own dense module, in place and with the same values. Returns `model`.

    With another `dtype` than the layers', the whole model is cast to it. Adapters stay, and can then be
    merged. The new weights require gradients unless the model has an adapter. After an error, nothing has
    changed.
    """
    checks.require(isinstance(model, nn.Module), "model", "an nn.Module", type(model).__name__)
    checks.one_of("dtype", dtype, (None, *WIDE_DTYPES))
    layers = {name: each for name, each in model.named_modules() if isinstance(each, FrozenWeights)}
    for name, layer in layers.items():
        _check(name or "model", layer)
    _adapters.check_can_follow(model)
    dtypes = {layer._local(stem).dtype for layer in layers.values() for stem in layer._BIASES}
    trains = not _adapters.wrappers(model)
    with torch.inference_mode(False), torch.no_grad():  # or the weights would be unfit for gradients
        modules = [_dense_module(layer, dtype, trains) for layer in layers.values()]
        for layer, dense in zip(layers.values(), modules, strict=True):
            _become(layer, dense)
        _adapters.follow(model)
        _guard.forget(model)
        if hf := _adapter_for(model):
            hf._quantizer.detach(model)
        return model if dtype is None or dtypes == {dtype} else model.to(dtype)


def _check(name: str, layer: FrozenWeights) -> None:
    if layer._origin is None and not isinstance(layer, nn.Linear):
        raise ValueError(
            f"{name}: these experts have replaced no dense module. Their values are "
            "`gate_up.dequantize()` and `down.dequantize()`"
        )
    if layer._shard:
        raise ValueError(f"{name}: is sharded. Load the model in one process, and dequantize it there")
    if getattr(getattr(layer, "_hf_hook", None), "offload", False):
        raise ValueError(f'{name}: is offloaded. Load the model with device_map="cpu", and dequantize that')


def _dense_module(layer: Any, dtype: torch.dtype | None, trains: bool) -> nn.Module:
    if layer._origin:
        dense = Origin(layer._origin.module).module
    else:
        dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    for mount in _dense.mounts(dense):
        weight, bias = layer._weight(mount.stem), layer._parameters[layer._BIASES[mount.stem]]
        values = mount.disarrange(weight.dequantize(dtype or weight.dtype)).contiguous()
        dense.register_parameter(mount.attribute, _parameter(values, trains))
        if bias is not None:
            own = _parameter(halved(bias, -1), bias.requires_grad) if mount.has_halves else bias
            dense.register_parameter(mount.bias, own)
    return dense


def _parameter(values: torch.Tensor, trains: bool) -> nn.Parameter:
    parameter: Any = nn.Parameter(values, trains)
    parameter._is_hf_initialized = True  # or transformers would draw it anew
    return parameter


def _become(layer: nn.Module, dense: nn.Module) -> None:
    """In place, because hooks and adapters hold the layer."""
    for name in _SETTINGS:
        vars(layer).pop(name, None)
    torch_compat.become(layer, dense)
    if "_old_forward" in vars(layer):  # what accelerate's hook calls
        vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)
