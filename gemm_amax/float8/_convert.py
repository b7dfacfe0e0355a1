"""Swapping a model's linear layers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from gemm_amax._api.leftovers import warn_of_leftovers
from gemm_amax.float8._config import Float8LinearConfig, check_type
from gemm_amax.float8._linear import Float8Linear


def convert_to_float8_training(
    module: nn.Module,
    *,
    module_filter_fn: Callable[[nn.Module, str], bool] | None = None,
    config: Float8LinearConfig | None = None,
) -> nn.Module:
    """Put a `Float8Linear` in place of each `nn.Linear` that `module_filter_fn(layer, name)` accepts.

    Returns `module`, or its replacement if it is itself such a layer. Convert before making the optimizer,
    adding hooks, or wrapping the model in DDP or FSDP2; `parallelize_module` may come before or after.

    One warning names the weights that look like a product's and cannot be converted, such as a stack of
    experts, unless the filter rejects their modules.
    """
    config = Float8LinearConfig() if config is None else config
    check_type("module", module, nn.Module)
    check_type("config", config, Float8LinearConfig)
    chosen = {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if _is_ordinary(layer) and (module_filter_fn is None or module_filter_fn(layer, name))
    }
    owners = Counter(id(each) for owner in module.modules() for each in owner.parameters(recurse=False))

    # Nothing is swapped until every layer has been accepted.
    swaps: dict[nn.Module, Float8Linear] = {}
    for name, layer in chosen.items():
        is_tied = owners[id(layer.weight)] > 1  # Its other owner needs it in high precision.
        own = replace(config, enable_fsdp_float8_all_gather=False) if is_tied else config
        try:
            swaps[layer] = Float8Linear.from_float(layer, own)
        except ValueError as error:
            raise ValueError(f"{name or 'module'}: {error}") from None
    settled = list(filter(_is_ordinary, module.modules()))
    warn_of_leftovers(module, "convert_to_float8_training", settled, filter_fn=module_filter_fn)
    if "" in chosen:
        return swaps[module]
    for name, layer in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(module.get_submodule(parent), child, swaps[layer])
    return module


def _is_ordinary(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """A subclass's own forward would be lost, and MultiheadAttention never calls that of its `out_proj`."""
    known = isinstance(layer, nn.Linear) and type(layer).forward in (nn.Linear.forward, Float8Linear.forward)
    return known and not isinstance(layer, NonDynamicallyQuantizableLinear)
