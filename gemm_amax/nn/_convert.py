"""Swapping a model's linear layers and experts for quantized ones."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from api_base import checks, torch_compat
from gemm_amax._api import parallel
from gemm_amax._api.arguments import WIDE_DTYPES, check_tensor
from gemm_amax._api.leftovers import warn_of_leftovers
from gemm_amax._api.quantize import ROUNDINGS
from gemm_amax.float8 import _fsdp
from gemm_amax.nn import _dense
from gemm_amax.nn._choose import choose
from gemm_amax.nn._frozen import FrozenWeights, check_options
from gemm_amax.nn._linear import BlockScaledLinear
from gemm_amax.nn._origin import Origin
from gemm_amax_kernels.common.formats import FORMATS


def quantize_model(
    model: nn.Module,
    format: str,
    *,
    activations: str | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    precision: str = "exact",
    rounding: str = "rceil",
) -> nn.Module:
    """Quantize `nn.Linear` layers, and transformers' experts and `Conv1D`, in place. Returns the model.

    A model that is itself such a layer cannot change in place: use the result. Routers, adapters and tied
    weights stay as they are, and so does a layer for which `filter_fn(layer, name)` is false. One warning
    names any other weight that stays. After an error, nothing has changed.
    """
    checks.require(isinstance(model, nn.Module), "model", "an nn.Module", type(model).__name__)
    check_options(format, activations, precision)
    checks.one_of("rounding", rounding, ROUNDINGS)
    checks.require(filter_fn is None or callable(filter_fn), "filter_fn", "a function", repr(filter_fn))
    chosen, settled, reasons = choose(model, filter_fn)
    for module, (name, *_) in chosen.items():
        _check_parameters(module, name, format)
    has_warned = warn_of_leftovers(model, "quantize_model", settled, filter_fn=filter_fn, reasons=reasons)
    if not (chosen or has_warned):
        warnings.warn("quantize_model found no nn.Linear to quantize", stacklevel=2)
    options = {"activations": activations, "precision": precision}
    # The bar shows only on a terminal or in a notebook. Made in inference mode, the layers would be unfit
    # for gradients and for loading.
    with (
        tqdm(chosen, f"Quantizing to {format}", unit="layer", disable=None) as bar,
        torch.inference_mode(False),
    ):
        layers = [_convert(module, format, rounding, options) for module in bar]

    if model in chosen:
        return layers[0]
    if chosen:
        _prepare_to_save(model, format, rounding=rounding, **options)
    for layer, names in zip(layers, chosen.values(), strict=True):
        for name in names:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, layer)
    _close_fused_paths(model)
    return model


def _check_parameters(module: Any, name: str, format: str) -> None:
    if torch_compat.is_parallelized(module):
        try:
            if (sharding := parallel.sharding_of(module.weight)).dim == 1:
                sharding.check_blocks(module.in_features, FORMATS[format].blocking.size)
        except ValueError as error:
            raise ValueError(f"{name or 'model'}: {error}") from None
        return
    for attribute, tensor in module.named_parameters(name, recurse=False):
        is_plain = type(tensor) in (nn.Parameter, _fsdp.ShardedWeight)
        checks.require(is_plain, attribute, "a plain nn.Parameter", type(tensor).__name__)
        check_tensor(attribute, _fsdp.unwrap(tensor), WIDE_DTYPES)


def _convert(module: Any, format: str, rounding: str, options: dict[str, Any]) -> FrozenWeights:
    mounts = _dense.mounts(module)
    if torch_compat.is_parallelized(module):
        # Gathered first, so that all ranks have NVFP4's one global scale.
        weight = mounts[0].quantize(module.weight.detach().full_tensor(), format, rounding)
        layer = BlockScaledLinear(weight, **options).train(module.training)
        layer._keep_shard(parallel.sharding_of(module.weight))
        layer.bias = module.bias
        torch_compat.carry_parallelism(module, layer)
        return layer
    dense = {mount: _fsdp.unwrap(getattr(module, mount.attribute)).detach() for mount in mounts}
    weights = {mount.stem: mount.quantize(weight, format, rounding) for mount, weight in dense.items()}
    biases = {mount.stem: getattr(module, mount.bias, None) for mount in mounts}
    return _dense.build(Origin(module), weights, biases, **options)


def _prepare_to_save(model: nn.Module, format: str, **options: Any) -> None:
    """If it is one of transformers' models, or a part of one."""
    config = getattr(sys.modules.get("transformers.configuration_utils"), "PretrainedConfig", ())
    if not any(isinstance(getattr(module, "config", None), config) for module in model.modules()):
        return
    try:
        from gemm_amax.hf import BlockScaledConfig, _quantizer
    except ImportError as error:
        warnings.warn(
            f"quantize_model: from_pretrained cannot read this model once saved. {error}", stacklevel=3
        )
    else:
        _quantizer.prepare_to_save(model, BlockScaledConfig(format, **options))


def _close_fused_paths(model: nn.Module) -> None:
    """torch's encoders have an inference path that reads dense weights. These flags are how they avoid it."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, BlockScaledLinear) for inner in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            elif isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
