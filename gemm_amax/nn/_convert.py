"""Swapping a model's linear layers for quantized ones."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import nn
from tqdm.auto import tqdm

from api_base import checks
from gemm_amax._api.arguments import WIDE_DTYPES, check_tensor
from gemm_amax.nn._frozen import check_options
from gemm_amax.nn._linear import BlockScaledLinear

# These pass their layer's `.weight` to a function of their own. Not every torch has both.
_WEIGHT_READERS = tuple(
    getattr(nn, name) for name in ("MultiheadAttention", "LinearCrossEntropyLoss") if hasattr(nn, name)
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NAMES_IN_A_WARNING = 3


def quantize_model(
    model: nn.Module,
    format: str,
    *,
    activations: str | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> nn.Module:
    """Replace `nn.Linear` layers with `BlockScaledLinear`, in place, and return the model.

    A model that is itself a Linear cannot change in place: use the result. A layer stays as it is if
    `filter_fn(layer, name)` is false or its weight is tied to another module's, and, with a warning, if
    swapping would lose behaviour, as of a subclass or a hook. After an error, nothing has changed.
    """
    checks.require(isinstance(model, nn.Module), "model", "an nn.Module", type(model).__name__)
    check_options(format, activations, "exact")
    checks.require(filter_fn is None or callable(filter_fn), "filter_fn", "a function", repr(filter_fn))
    chosen = _choose(model, filter_fn)
    for linear, (name, *_) in chosen.items():
        _check_parameters(linear, name)
    # The bar shows only on a terminal or in a notebook.
    with tqdm(chosen, f"Quantizing to {format}", unit="layer", disable=None) as progress:
        layers = [BlockScaledLinear.from_linear(each, format, activations=activations) for each in progress]

    for layer, names in zip(layers, chosen.values(), strict=True):
        for name in names:
            if not name:
                return layer
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, layer)
    _close_fused_paths(model)
    return model


def _choose(
    model: nn.Module, filter_fn: Callable[[nn.Module, str], bool] | None
) -> dict[nn.Linear, list[str]]:
    """Each layer to swap, with every name that it has."""
    found: dict[nn.Linear, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            found[module].append(name)
    tied = _tied_modules(model)
    chosen, kept = {}, []
    for linear, names in found.items():
        if linear in tied or (filter_fn is not None and not all(filter_fn(linear, name) for name in names)):
            continue
        if reason := _reason_to_keep(linear, [model.get_submodule(n.rpartition(".")[0]) for n in names]):
            kept.append(f"{names[0] or 'the model'} ({reason})")
        else:
            chosen[linear] = names
    if kept:
        listed = ", ".join(kept[:_NAMES_IN_A_WARNING]) + ", …" * (len(kept) > _NAMES_IN_A_WARNING)
        warnings.warn(f"quantize_model leaves {len(kept)} layer(s) as they are: {listed}", stacklevel=3)
    elif not chosen:
        warnings.warn("quantize_model found no nn.Linear to quantize", stacklevel=3)
    return chosen


def _memory(tensor: torch.Tensor) -> Hashable:
    """Equal for one tensor, and for two over the same memory, as loading with assign=True leaves a tie."""
    has_address = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr()) if has_address and tensor.data_ptr() else id(tensor)


def _tied_modules(model: nn.Module) -> set[nn.Module]:
    """Those whose `weight` is also held by another."""
    holders: dict[Hashable, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            holders[_memory(tensor)].append((module, name))
    return {module for held in holders.values() if len(held) > 1 for module, name in held if name == "weight"}


def _reason_to_keep(linear: nn.Linear, parents: list[nn.Module]) -> str | None:
    for parent in parents:
        if isinstance(parent, _WEIGHT_READERS):
            return f"{type(parent).__name__} reads its weight"
    if type(linear) is not nn.Linear:
        return f"{type(linear).__name__} is a subclass"
    if "forward" in vars(linear) or any(getattr(linear, hooks) for hooks in _HOOKS):
        return "it has hooks"
    return None


def _check_parameters(linear: nn.Linear, name: str) -> None:
    for attribute, tensor in linear.named_parameters(name, recurse=False):
        is_plain = type(tensor) is nn.Parameter
        checks.require(is_plain, attribute, "a plain nn.Parameter", type(tensor).__name__)
        check_tensor(attribute, tensor, WIDE_DTYPES)


def _close_fused_paths(model: nn.Module) -> None:
    """torch's encoders have an inference path that reads dense weights. These flags are how they avoid it."""
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(inner, BlockScaledLinear) for inner in module.modules()):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            elif isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
