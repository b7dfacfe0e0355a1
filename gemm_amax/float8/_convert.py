"""Converting a model's linear layers."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from api_base import torch_compat
from gemm_amax._api.leftovers import warn_of_leftovers
from gemm_amax.float8._config import Float8LinearConfig, check_type
from gemm_amax.float8._linear import Float8Linear

Filter = Callable[[nn.Module, str], bool]


def convert_to_float8_training(
    module: nn.Module,
    *,
    module_filter_fn: Filter | None = None,
    config: Float8LinearConfig | None = None,
) -> nn.Module:
    """Make a `Float8Linear` of each `nn.Linear` that `module_filter_fn(layer, name)` accepts, in place.

    Returns `module`. Each layer stays the same object, with its hooks, buffers and attributes. If one cannot
    be converted, none is. Convert before FSDP2's `fully_shard`. Float8 all-gather needs new parameters, so
    with it convert before making the optimizer too.

    One warning names the weights that look like a product's and cannot be converted, such as a stack of
    experts, unless the filter rejects their modules.
    """
    config = Float8LinearConfig() if config is None else config
    check_type("module", module, nn.Module)
    check_type("config", config, Float8LinearConfig)
    owners = Counter(id(each) for owner in module.modules() for each in owner.parameters(recurse=False))

    # Nothing changes until every layer has been accepted.
    ready: dict[nn.Module, Float8Linear] = {}
    for layer, name in _choose(module, module_filter_fn).items():
        is_tied = owners[id(layer.weight)] > 1  # Its other owner needs it in high precision.
        own = replace(config, enable_fsdp_float8_all_gather=False) if is_tied else config
        try:
            _check_class_can_change(layer)
            ready[layer] = Float8Linear.from_float(layer, own)
        except ValueError as error:
            raise ValueError(f"{name or 'module'}: {error}") from None
    settled = list(filter(_is_ordinary, module.modules()))
    is_wanted = module_filter_fn and functools.partial(_ask_of_a_leftover, module_filter_fn)
    warn_of_leftovers(module, "convert_to_float8_training", settled, filter_fn=is_wanted)
    for each, like in ready.items():
        _become(each, like)
    return module


def _choose(module: nn.Module, filter_fn: Filter | None) -> dict[nn.Linear, str]:
    """With the first name of each."""
    answers: dict[nn.Linear, tuple[str, bool]] = {}
    for name, layer in module.named_modules(remove_duplicate=False):
        if _is_ordinary(layer):
            answer = filter_fn is None or bool(filter_fn(layer, name))
            first, earlier = answers.setdefault(layer, (name, answer))
            if answer != earlier:
                raise ValueError(
                    f"module_filter_fn: expected one answer for {first} and {name}, which are one layer"
                )
    return {layer: name for layer, (name, is_chosen) in answers.items() if is_chosen}


def _check_class_can_change(layer: nn.Linear) -> None:
    if "forward" in vars(layer):
        raise ValueError(
            "its `forward` has been replaced, as accelerate's hooks do, and would go on in high precision. "
            "Convert first, or leave it out with module_filter_fn"
        )
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and loaded if anything is sharded.
    if fsdp is not None and isinstance(layer, fsdp.FSDPModule):
        raise ValueError("expected a layer that is no FSDPModule yet (convert before fully_shard)")


def _become(layer: Any, like: Float8Linear) -> None:
    if like.weight is not layer.weight:
        torch_compat.carry_gradient_hooks(layer.weight, like.weight)
    layer.__class__ = Float8Linear
    layer.config, layer.weight = like.config, like.weight


def _ask_of_a_leftover(filter_fn: Filter, module: nn.Module, name: str) -> bool:
    """torchao's filters are written for linear layers. The answer decides only what the warning lists."""
    try:
        return filter_fn(module, name)
    except Exception:
        if isinstance(module, nn.Linear):
            raise
        return True


def _is_ordinary(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """A subclass's own forward would be lost, and MultiheadAttention never calls that of its `out_proj`."""
    known = isinstance(layer, nn.Linear) and type(layer).forward in (nn.Linear.forward, Float8Linear.forward)
    return known and not isinstance(layer, NonDynamicallyQuantizableLinear)
