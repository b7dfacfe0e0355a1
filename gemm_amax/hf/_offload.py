"""Layers that a `device_map` keeps on the CPU or on disk, and brings to a GPU for each call.

accelerate's hook does that for parameters. It would bring a weight's stored form, which a layer has to
rearrange on every call, so ours rest in the form that the kernels read.
"""

import tempfile
from collections import ChainMap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device


def _hook(module: nn.Module) -> Any:
    """accelerate's, if it offloads this module."""
    hook = getattr(module, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None


def _maps(hook: Any) -> list[Any]:
    """Where it finds parameters. accelerate's own comes last."""
    return getattr(hook.weights_map, "maps", [hook.weights_map])


def _at_rest(model: Any, name: str, hook: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    if get_device(model.hf_device_map, name) != "disk":
        return tensors
    if (folder := _maps(hook)[-1].dataset.save_folder) is None:
        raise ValueError(f"offload_folder: expected a folder, since device_map puts {name} on disk, got None")
    # The mapping outlives the file's name, so nothing is left behind and no later load can overwrite it.
    with tempfile.TemporaryDirectory(dir=folder) as own:
        torch.save(tensors, file := Path(own, "layer.pt"))
        return torch.load(file, mmap=True, weights_only=True)


def parameter(model: Any, name: str) -> None:
    """Hand one that accelerate has not seen to its hook."""
    parent, _, attribute = name.rpartition(".")
    if hook := _hook(module := model.get_submodule(parent)):
        own = module._parameters[attribute]
        hook.weights_map = ChainMap(_at_rest(model, name, hook, {attribute: own}), *_maps(hook))
        module._parameters[attribute] = nn.Parameter(own.to("meta"), own.requires_grad)


def weights(model: Any, name: str, device: torch.device) -> None:
    if hook := _hook(layer := model.get_submodule(name)):
        hook.offload_buffers = False
        held = {key: part for key, part in layer._buffers.items() if part is not None}
        visit = _Visit(_at_rest(model, f"{name}.weight", hook, held), device)
        visit.leave(layer)
        layer.register_forward_pre_hook(visit.arrive)
        layer.register_forward_hook(visit.leave, always_call=True)


class _Visit:
    def __init__(self, at_rest: dict[str, Tensor], device: torch.device) -> None:
        self._at_rest, self._device = at_rest, device

    @torch.compiler.disable
    def arrive(self, layer: Any, *_: Any) -> None:
        self._at_rest = {key: part for key, part in layer._buffers.items() if part is not None}
        layer._buffers.update({key: part.to(self._device) for key, part in self._at_rest.items()})

    @torch.compiler.disable
    def leave(self, layer: Any, *_: Any) -> None:
        layer._buffers.update(self._at_rest)
