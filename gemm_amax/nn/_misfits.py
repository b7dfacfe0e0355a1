"""States that are dense where the model is quantized, or the reverse. The errors give the call that fits."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def check_layer(layer: Any, state: dict[str, Any], prefix: str) -> None:
    """Raises if `state` has the weights of the dense module that `layer` has replaced, or its adapter's."""
    dense = layer._origin.module if layer._origin else None
    names = ["weight"] if dense is None else [name for name in dense._parameters if "bias" not in name]
    for key in (prefix + name for name in names):
        if type(state.get(key)) in (Tensor, nn.Parameter) and state[key].numel():
            format = layer._local(next(iter(layer._BIASES))).format
            kept = "type(layer) is torch.nn.Linear" if dense is not None else f"name != {prefix[:-1]!r}"
            raise ValueError(
                f"{key}: expected a {type(layer).__name__}'s tensors, got a plain one. Load a dense model "
                "before `quantize_model`, and another library's with `load_quantized`. If the state has "
                f"other layers quantized, build its skeleton with `quantize_model(model, {format!r}, "
                f"quantize_head=True, filter_fn=lambda layer, name: {kept})`"
            )
    if factors := [key for key in state if key.startswith(prefix) and "lora_" in key[len(prefix) :]]:
        raise ValueError(
            f"{factors[0]}: is an adapter's factor, and this layer has no adapter. Load it with peft"
        )


def expect_dense(modules: Iterable[nn.Module], model: str, format: str) -> None:
    """For those that stay dense by default. `model` is how the call that quantizes them spells its model."""
    call = f"quantize_model({model}, {format!r}, quantize_head=True)"
    for module in modules:
        if type(module) is nn.Linear:
            module.register_load_state_dict_pre_hook(functools.partial(_check_dense, call))


def _check_dense(call: str, module: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    if keys := [key for key in state if key.startswith(prefix + "weight_")]:
        others[-1].append(f"{keys[0]}: the state has this layer quantized. Build its skeleton with `{call}`")
        state.update(module.named_parameters(prefix[:-1], recurse=False))  # so that it stays as it is
