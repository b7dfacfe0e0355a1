"""Swapping a model's linear layers and experts for quantized ones."""

import contextlib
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
from gemm_amax._calibrate import batches
from gemm_amax.float8 import _fsdp
from gemm_amax.nn import _adapters, _dense, _guard, _misfits, _patterns
from gemm_amax.nn._calibration import Weights, calibrate
from gemm_amax.nn._choose import Choice, Filter, choose, heads
from gemm_amax.nn._frozen import FrozenWeights
from gemm_amax.nn._joined import shared_amax, warn_of_two_formats
from gemm_amax.nn._linear import BlockScaledLinear
from gemm_amax.nn._origin import Origin
from gemm_amax_kernels.config.formats import FORMATS


def quantize_model(
    model: nn.Module,
    format: _patterns.Formats,
    *,
    activations: str | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    precision: str = "exact",
    rounding: str = "rceil",
    quantize_head: bool = False,
    calibration: batches.Batches | None = None,
) -> nn.Module:
    """Quantize `nn.Linear` layers, and transformers' experts and `Conv1D`, in place. Returns the model.

    A model that is itself such a layer cannot change in place: use the result. Routers, adapters and tied
    weights stay as they are, and so does a layer for which `filter_fn(layer, name)` is false. The heads of
    transformers' models stay unless `quantize_head`. One warning names any other weight that stays. After an
    error, nothing has changed.

    `format` may map patterns to formats: names, their endings, or regular expressions for their beginnings.
    A layer takes its whole name's, or else the first that matches. With None, or with no match, it stays.

    `calibration` has token tensors, or dicts of the model's keywords. Scales and elements are then chosen,
    in place of `rounding`, so that each layer's outputs on that data change least. The model runs a block at
    a time. If the batches are on a GPU and the model is not, each block goes there for its turn.
    """
    checks.require(isinstance(model, nn.Module), "model", "an nn.Module", type(model).__name__)
    named = _patterns.check_formats(format, activations, precision)
    checks.one_of("rounding", rounding, ROUNDINGS)
    checks.require(filter_fn is None or callable(filter_fn), "filter_fn", "a function", repr(filter_fn))
    checks.one_of("quantize_head", quantize_head, (False, True))
    data = None if calibration is None else batches.read("calibration", calibration)
    hf = _adapter_for(model)
    chosen, formats, settled, reasons = choice = plan(model, format, filter_fn, quantize_head)
    if hf:
        warn_of_two_formats(model, formats)
    has_warned = warn_of_leftovers(model, "quantize_model", settled, filter_fn=filter_fn, reasons=reasons)
    if not (chosen or has_warned):
        warnings.warn("quantize_model found no nn.Linear to quantize", stacklevel=2)
    options = {"activations": activations, "precision": precision}
    kept = _kept(model)
    with torch.inference_mode(False):  # or the layers would be unfit for gradients and for loading
        weights = quantized(model, choice, rounding, data)
        layers = [_build(module, weights.pop(module), options) for module in chosen]

    if model in chosen:
        return layers[0]
    if chosen and hf:
        config = hf.BlockScaledConfig(format, rounding=rounding, quantize_head=quantize_head, **options)
        hf._quantizer.prepare_to_save(model, config)
    if chosen:
        _guard.protect(model)
    for layer, names in zip(layers, chosen.values(), strict=True):
        for name in names:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, layer)
    _close_fused_paths(model)
    _misfits.expect_dense(() if quantize_head else heads(model), "model", named[0])
    _misfits.expect_dense(kept, "model.float()", named[0])
    for module in reversed(list(model.modules())):
        _adapters.guard(module, *module.children())
    _adapters.follow(model)
    return model


def plan(
    model: nn.Module, format: _patterns.Formats, filter_fn: Filter | None, quantize_head: bool
) -> Choice:
    choice = choose(model, format, filter_fn, quantize_head, _kept(model))
    for module, (name, *_) in choice.chosen.items():
        _check_parameters(module, name, choice.formats[module])
    return choice


def _kept(model: nn.Module) -> list[nn.Module]:
    return list(hf._kept.kept_dense(model)) if (hf := _adapter_for(model)) else []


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


def _whole(module: Any, attribute: str = "weight") -> torch.Tensor:
    """A sharded weight is gathered, so that all ranks have NVFP4's one global scale."""
    dense = getattr(module, attribute).detach()
    return dense.full_tensor() if torch_compat.is_parallelized(module) else _fsdp.unwrap(dense)


def _shared_amax(model: nn.Module, choice: Choice) -> dict[nn.Module, float]:
    scaled = [module for module, format in choice.formats.items() if FORMATS[format].has_global_scale]
    modules = {name: module for module in scaled for name in choice.chosen[module]}
    by_name = shared_amax(model, modules, lambda name: _whole(modules[name]))
    return {modules[name]: amax for name, amax in by_name.items()}


def quantized(
    model: nn.Module, choice: Choice, rounding: str, data: list[batches.Batch] | None
) -> dict[nn.Module, Weights]:
    amaxes, names = _shared_amax(model, choice), {module: each[0] for module, each in choice.chosen.items()}

    def rounded(module: nn.Module) -> Weights:
        weights, rule = {}, "mse" if data else rounding
        for mount in _dense.mounts(module):
            key = f"{names[module]}.{mount.attribute}".removeprefix(".")
            dense = _whole(module, mount.attribute)
            weights[mount.stem] = mount.quantize(key, dense, choice.formats[module], rule, amaxes.get(module))
        return weights

    done = calibrate(model, names, data, rounded) if data else ((each, rounded(each)) for each in names)
    title = "Calibrating" if data else f"Quantizing to {' and '.join(sorted(set(choice.formats.values())))}"
    # The bar shows only on a terminal or in a notebook.
    with contextlib.closing(done), tqdm(done, title, len(names), unit="layer", disable=None) as bar:
        return dict(bar)


def _build(module: Any, weights: Weights, options: dict[str, Any]) -> FrozenWeights:
    if torch_compat.is_parallelized(module):
        layer = BlockScaledLinear(weights["weight"], **options).train(module.training)
        layer.weight = _sharded(layer.weight, module.weight)
        layer.bias = module.bias
        torch_compat.carry_parallelism(module, layer)
        return layer
    biases = {mount.stem: getattr(module, mount.bias, None) for mount in _dense.mounts(module)}
    return _dense.build(Origin(module), weights, biases, **options)


def _sharded(weight: torch.Tensor, like: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor  # slow to import

    own = distribute_tensor(weight, like.device_mesh, like.placements, src_data_rank=None)
    return nn.Parameter(own, requires_grad=False)


def _adapter_for(model: nn.Module) -> Any:
    """`gemm_amax.hf`, if this is a model of transformers 5, or a part of one."""
    config = getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", ())
    if not any(isinstance(getattr(module, "config", None), config) for module in model.modules()):
        return None
    from gemm_amax import hf

    return hf


def _close_fused_paths(model: nn.Module) -> None:
    """torch's encoders have an inference path that reads dense weights. These flags are how they avoid it."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, BlockScaledLinear) for inner in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            elif isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
