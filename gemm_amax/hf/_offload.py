"""Layers that a `device_map` keeps on the CPU or on disk, and brings to a GPU for each call.

accelerate's hook does that. It was made before we read our parameters, so we tell it where those rest.
"""

import functools
import tempfile
from collections import ChainMap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device

from gemm_amax.nn._weight import BlockScaledWeight, parts


def _hook(module: nn.Module) -> Any:
    """accelerate's, if it offloads this module."""
    hook = getattr(module, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None


def _maps(hook: Any) -> list[Any]:
    """Where it finds parameters. accelerate's own comes last."""
    return getattr(hook.weights_map, "maps", [hook.weights_map])


def _at_rest(model: Any, name: str, hook: Any, tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if get_device(model.hf_device_map, name) != "disk":
        return tensor
    if (folder := _maps(hook)[-1].dataset.save_folder) is None:
        raise ValueError(f"offload_folder: expected a folder, since device_map puts {name} on disk, got None")
    # The mapping outlives the file's name, so nothing is left behind and no later load can overwrite it.
    with tempfile.TemporaryDirectory(dir=folder) as own:
        torch.save(tensor, file := Path(own, "layer.pt"))
        return torch.load(file, mmap=True, weights_only=True)


def forget(module: nn.Module, name: str) -> None:
    """A tensor that has gone. The hook would look for it when it is removed, as it is by peft."""
    if hook := _hook(module):
        hook.original_devices.pop(name, None)


def parameter(model: Any, name: str) -> None:
    """Hand one that accelerate has not seen to its hook."""
    parent, _, attribute = name.rpartition(".")
    if hook := _hook(module := model.get_submodule(parent)):
        own = module._parameters[attribute]
        hook.weights_map = ChainMap({attribute: _at_rest(model, name, hook, own)}, *_maps(hook))
        module._parameters[attribute] = nn.Parameter(own.to("meta"), own.requires_grad)


def weights(model: Any, name: str) -> None:
    if hook := _hook(layer := model.get_submodule(name)):
        visit = _Visit()
        for stem in layer._BIASES:
            rest = functools.partial(_at_rest, model, f"{name}.weight", hook)
            visit.at_rest[stem] = BlockScaledWeight(parts.mapped(layer._weight(stem), rest))
        hook.weights_map = ChainMap(visit.at_rest, *_maps(hook))
        visit.leave(layer)
        layer.register_forward_pre_hook(visit.arrive)
        layer.register_forward_hook(visit.leave, always_call=True)


class _Visit:
    """Between calls the layer holds its resting weights, so its state_dict needs nothing of accelerate."""

    def __init__(self) -> None:
        self.at_rest: dict[str, Tensor] = {}

    @torch.compiler.disable
    def arrive(self, layer: Any, *_: Any) -> None:
        self.at_rest.update(
            {stem: layer._parameters[stem] for stem in self.at_rest}
        )  # as a load has left them

    @torch.compiler.disable
    def leave(self, layer: Any, *_: Any) -> None:
        layer._parameters.update(self.at_rest)
