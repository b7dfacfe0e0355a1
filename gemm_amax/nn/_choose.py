"""Which of a model's modules are quantized, and why the others are not."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from api_base import torch_compat
from gemm_amax.nn import _dense, _patterns
from gemm_amax.nn._experts import BlockScaledExperts
from gemm_amax.nn._frozen import FrozenWeights

Filter = Callable[[nn.Module, str], bool]

# These pass their layer's `.weight` to a function of their own. Not every torch has both.
_WEIGHT_READERS = tuple(
    getattr(nn, name) for name in ("MultiheadAttention", "LinearCrossEntropyLoss") if hasattr(nn, name)
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ROUTER = re.compile("gate|router")


class Choice(NamedTuple):
    chosen: dict[nn.Module, list[str]]  # with every name that each has
    formats: dict[nn.Module, str]  # of those
    settled: set[nn.Module]  # those, and what is meant to stay
    reasons: dict[nn.Module, str]  # for what the user would expect to be converted, and is not


def choose(
    model: nn.Module,
    format: _patterns.Formats,
    filter_fn: Filter | None,
    quantize_head: bool,
    kept: Iterable[nn.Module] = (),
    spelled: Mapping[nn.Module, set[str]] | None = None,
) -> Choice:
    """`spelled` has the names that patterns may use for each module, if there are more than the model's."""
    found: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        found[module].append(name)
    converted = {module for module in found if isinstance(module, FrozenWeights)}
    staying = {*kept, *_tied(model), *_adapters(model), *_routers(model)}
    choice = Choice({}, {}, converted | staying | set(() if quantize_head else heads(model)), {})
    layers = [each for each in found if isinstance(each, nn.Linear) or _dense.mounts(each)]
    layers = [each for each in layers if each not in choice.settled]
    formats = _patterns.assign(format, spelled or _patterns.spellings(model), layers)
    choice.settled.update(found.keys() - formats.keys())
    for module, names in ((each, found[each]) for each in layers if each in formats):
        parents = [parent for name in names for parent in _holders(model, name)]
        if filter_fn and not all(filter_fn(module, name) for name in names):
            choice.settled.add(module)
        elif reason := reason_to_keep(module, parents):
            choice.reasons[module] = reason
        else:
            choice.chosen[module], choice.formats[module] = names, formats[module]
            choice.settled.add(module)
    return choice


def _holders(model: nn.Module, name: str) -> Iterator[nn.Module]:
    """The parent, and if that is one of peft's wrappers, those around it."""
    while name:
        name, _, attribute = name.rpartition(".")
        yield model.get_submodule(name)
        if attribute != "base_layer" or not name.endswith(".base_layer"):
            return


def reason_to_keep(module: nn.Module, parents: list[nn.Module]) -> str | None:
    for parent in parents:
        if isinstance(parent, _WEIGHT_READERS) or _adapts_the_weight_itself(parent, module):
            return f"{type(parent).__name__} reads its weight"
    if not _dense.mounts(module):
        return f"{type(module).__name__} is a subclass"
    if _dense.is_experts(module) and (unknown := _dense.unknown_tensors(module)):
        return f"its {unknown[0]} is no part of the experts interface"
    has_hooks = any(getattr(module, hooks) for hooks in _HOOKS) and not torch_compat.is_parallelized(module)
    return "it has hooks" if has_hooks or "forward" in vars(module) else None


def _adapts_the_weight_itself(parent: Any, module: nn.Module) -> bool:
    """peft's variants of LoRA, such as DoRA, and its adapters of any parameter but experts' weights."""
    if not hasattr(parent, "adapter_layer_names"):
        return False
    if not hasattr(parent, "parameter_name"):
        return bool(getattr(parent, "lora_variant", None))
    weights = [mount.attribute for mount in _dense.mounts(module) if _dense.is_experts(module)]
    return parent.parameter_name not in weights or bool(parent.merged_adapters)


def _memory(tensor: torch.Tensor) -> Hashable:
    """Equal for one tensor, and for two over the same memory, as loading with assign=True leaves a tie."""
    has_address = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr()) if has_address and tensor.data_ptr() else id(tensor)


def _tied(model: nn.Module) -> set[nn.Module]:
    """Those whose `weight` is also held by another."""
    holders: dict[Hashable, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            holders[_memory(tensor)].append((module, name))
    return {module for held in holders.values() if len(held) > 1 for module, name in held if name == "weight"}


def heads(model: nn.Module) -> Iterator[nn.Module]:
    """A transformers model's output embedding, and its task head: what it has beside whole models.

    They are what people resize and train, and what engines expect to be dense.
    """
    pretrained: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for each in model.modules():
        if not isinstance(each, pretrained):
            continue
        if isinstance(embedding := each.get_output_embeddings(), nn.Module):
            yield from embedding.modules()
        for child in each.children() if each.base_model is not each else ():
            parts = list(child.modules())
            if child is not each.base_model and not any(isinstance(part, pretrained) for part in parts):
                yield from parts


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """What peft trains. Each of its wrappers names the attributes that hold it."""
    for module in model.modules():
        names = getattr(module, "adapter_layer_names", ())
        for name, child in module.named_children():
            if name in names or (names and name == "original_module"):
                yield from child.modules()


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """A small error in a router sends a token to other experts, and there is little memory to gain."""
    for module in model.modules():
        children: dict[str, Any] = dict(module.named_children())
        bare = [
            each.get_base_layer() if hasattr(each, "get_base_layer") else each for each in children.values()
        ]
        if any(_dense.is_experts(each) or isinstance(each, BlockScaledExperts) for each in bare):
            for name, child in children.items():
                if _ROUTER.search(name) and not name.endswith("proj"):
                    yield from child.modules()
