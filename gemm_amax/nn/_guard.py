"""Layers in the models of libraries whose loaders draw missing weights at random.

Such a loader finds no `weight` for a layer, and goes on. So when a layer is put into a module, the models
that hold that module are protected. One of transformers' learns to save itself. Any other gets a guard in its
state, an empty tensor under the dense weight's name, on whose shape the loader raises.
"""

import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from api_base import torch_compat
from gemm_amax._checkpoint import stored

_TRANSFORMERS = ("transformers.modeling_utils", "PreTrainedModel")
_OTHERS = (("diffusers.models.modeling_utils", "ModelMixin"), ("huggingface_hub.hub_mixin", "ModelHubMixin"))
_searched: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # whatever holds these is protected


@functools.cache
def watch() -> None:
    """From the first layer on, since `set_submodule` and assignments tell only torch's hook."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or torch.compiler.is_compiling() or parent in _searched:
        return
    if name in parent._modules:
        is_in_doubt = _may_be_held(parent)
    else:  # A model that builds a layer itself also loads it. One that takes in a whole model does not.
        models = _imported(_TRANSFORMERS, *_OTHERS)
        is_in_doubt = "_is_hf_initialized" in vars(parent) or all(
            isinstance(each, models) for each in (parent, child)
        )
    if is_in_doubt and any(hasattr(type(each), "_BIASES") for each in child.modules()):
        _search(parent)


def protect(module: nn.Module) -> None:
    """Before layers go into it. It spares a search for each of them."""
    if module not in _searched and any(map(_may_be_held, module.modules())):
        _search(module)


def forget(module: nn.Module) -> None:
    """Its layers have gone, so whatever holds it is no longer protected."""
    _searched.difference_update(module.modules())


def drop(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Takes a layer's guard out of `state`, which it returns."""
    guard = state.get(key := prefix + "weight")
    if key + stored.HEADER in state and isinstance(guard, torch.Tensor) and guard.shape == (0,):
        del state[key]
    return state


def _imported(*classes: tuple[str, str]) -> tuple[type[nn.Module], ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in classes)
    return tuple(filter(None, found))


def _is_of_transformers(module: nn.Module) -> bool:
    """It marks each module that it has initialized or loaded."""
    return "_is_hf_initialized" in vars(module) or type(module).__module__.startswith("transformers.")


def _may_be_held(module: nn.Module) -> bool:
    return _is_of_transformers(module) or bool(_imported(*_OTHERS))


def _search(module: nn.Module) -> None:
    """A module does not know its parents, so this asks the garbage collector, in about 0.1 s."""
    from gemm_amax.nn._convert import _adapter_for  # which imports the layers

    libraries = _imported(_TRANSFORMERS, *_OTHERS)
    alive, inside = _instances({type(module), *_with_subclasses(*libraries)}), set(module.modules())
    for model in (each for each in alive if isinstance(each, libraries) and "_modules" in vars(each)):
        if model in inside or any(each is module for each in model.modules()):
            hf = _adapter_for(model) if isinstance(model, _imported(_TRANSFORMERS)) else None
            if not (hf and hf._quantizer.attach(model)):
                _guard(model)
            _searched.update(model.modules())
    is_hidden = not any(each is module for each in alive)  # by gc.freeze(), and so are its parents
    is_theirs = isinstance(module, libraries) or _is_of_transformers(module)
    if is_hidden and is_theirs and not hasattr(module, "hf_quantizer"):
        _guard(module)
    _searched.update(inside)


def _with_subclasses(*classes: type) -> Iterator[type]:
    for each in classes:
        yield each
        yield from _with_subclasses(*each.__subclasses__())


def _instances(classes: set[type]) -> list[Any]:
    """No Python code runs while the list is held: it has tuples that other threads are still building."""
    wanted, everything = set(map(id, classes)), gc.get_objects()
    return list(itertools.compress(everything, map(wanted.__contains__, map(id, map(type, everything)))))


def _guard(model: nn.Module) -> None:
    if not torch_compat.has_state_dict_hook(model, _add_guards):
        model.register_state_dict_post_hook(_add_guards)


def _add_guards(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and key.endswith(".weight" + stored.HEADER)]:
        state[key.removesuffix(stored.HEADER)] = torch.empty(0, device="cpu")
