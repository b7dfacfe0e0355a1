"""What peft has to be told about a quantized model. It asks a model nothing, so its tuners get our methods.

| The tuner's        | Left alone, it would                           | So first                           |
| inject_adapter     | find no parameter on our experts, and go on    | they show the dense module's       |
| _inject_parameters | adapt what cannot be, and fail when it runs    | that is refused                    |
| _check_merge_...   | merge dense layers, and then fail at our first | that is refused                    |

So peft translates a config, and builds its wrappers, exactly as on the dense model, and an adapter's file is
the same. Its wrappers of our experts then take the class in `_lora`.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from api_base import torch_compat
from gemm_amax.nn._state import with_removable_weights
from gemm_amax.nn._weight import BlockScaledWeight, sharding

NO_MERGE = (
    "an adapter cannot be merged into a block-scaled weight, since rounding would erase most of it. Keep the "
    "adapter as it is, or call `gemm_amax.nn.dequantize_model(model).merge_and_unload()`. If you have the "
    "dense model, you can also merge it into the dense model and quantize that."
)
_PROJECTIONS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3"}
# The other values of `init_lora_weights` read a module's `weight`, or need a pass over a linear layer.
_INITS = (True, False, "gaussian")


@functools.cache
def watch() -> None:
    """From the first layer on. A tuner registers its model as a child, before it adapts that."""
    nn.modules.module.register_module_module_registration_hook(lambda parent, _, child: guard(parent, child))


def guard(module: Any, *children: nn.Module | None) -> None:
    """Does nothing unless `module` is one of peft's tuners, or holds one."""
    is_tuner = hasattr(type(module), "_check_merge_allowed")
    if (is_tuner or any(map(_is_guarded, children))) and not _is_guarded(module):
        torch_compat.replace_state_dicts(module, with_removable_weights)
    if is_tuner:
        vars(module)["inject_adapter"] = functools.partial(_inject_adapter, module)
        vars(module)["_inject_parameters"] = functools.partial(_inject_parameters, module)
        vars(module)["_check_merge_allowed"] = functools.partial(_check_merge, module)


def _is_guarded(module: nn.Module | None) -> bool:
    return module is not None and torch_compat.has_state_dict_hook(module, with_removable_weights)


def wrappers(model: nn.Module) -> dict[str, Any]:
    """peft's, by name."""
    return {name: each for name, each in model.named_modules() if hasattr(each, "adapter_layer_names")}


def follow(model: nn.Module) -> None:
    """Fit the wrappers to what they now hold, after layers or wrappers have come or gone."""
    for wrapper in wrappers(model).values():
        if hasattr(wrapper, "parameter_name"):
            from gemm_amax.nn import _lora  # which imports peft

            _lora.fit(wrapper, _stems(wrapper.get_base_layer()).get(wrapper.parameter_name))
        elif hasattr(wrapper, "fan_in_fan_out") and _is_conv1d(wrapper.get_base_layer()):
            for each in wrapper.modules():
                if hasattr(each, "fan_in_fan_out"):
                    each.fan_in_fan_out = True


def check_can_follow(model: nn.Module) -> None:
    """A tuner that took a layer for an `nn.Linear` must be able to learn that it is a `Conv1D` again."""
    for name, wrapper in wrappers(model).items():
        origin = getattr(getattr(wrapper, "base_layer", None), "_origin", None)
        if origin and _is_conv1d(origin.module) and not hasattr(wrapper, "fan_in_fan_out"):
            kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
            raise ValueError(f"{name}: would be a Conv1D again, which its adapter, a {kind}, cannot hold")


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def _is_quantized(module: nn.Module) -> bool:
    return any(isinstance(sharding.local(each), BlockScaledWeight) for each in module._parameters.values())


def _stems(module: Any) -> dict[str, str]:
    """Empty unless these are experts of ours. Their weights' stems, by the names that adapters use."""
    from gemm_amax.nn import _dense  # which imports the layers

    if isinstance(module, nn.Linear) or not _is_quantized(module):
        return {}
    if module._origin is None:
        return {stem: stem for stem in module._BIASES}
    return {mount.attribute: mount.stem for mount in _dense.mounts(module._origin.module)}


def _check_merge(tuner: Any) -> None:
    for name, module in tuner.model.named_modules():
        if name.endswith(".base_layer") and _is_quantized(module):
            raise ValueError(f"{name.replace('.base_layer', '')}: {NO_MERGE}")
    type(tuner)._check_merge_allowed(tuner)


def _inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *others: Any, **options: Any) -> None:
    experts, config = [each for each in model.modules() if _stems(each)], tuner.peft_config[adapter_name]
    if config.inference_mode:
        check_not_on_disk(model)
    if experts and config.peft_type != "LORA" and not config.inference_mode:
        _check_other_tuner(config, model)
    with contextlib.ExitStack() as stack:
        stack.callback(follow, model)
        for layer in experts:
            if layer._origin:
                stack.enter_context(_with_dense_parameters(layer))
        type(tuner).inject_adapter(tuner, model, adapter_name, *others, **options)
    if experts and not config.inference_mode and (idle := _idle_names(config, model)):
        example = [f"experts.{name}" for name in _stems(experts[0])]
        warnings.warn(
            f"target_modules: {idle} match nothing, since peft does not translate them for this model's "
            f"experts. To adapt those, pass target_parameters={example}",
            stacklevel=2,
        )


@contextlib.contextmanager
def _with_dense_parameters(layer: Any) -> Iterator[None]:
    """Stand-ins that take no memory. Their order decides which of peft's wrappers is the inner one."""
    dense, own, like = layer._origin.module, layer._parameters, layer._local("down")
    one = torch.zeros((), dtype=like.dtype, device=like.device)
    shapes = {name: each.shape for name, each in dense.named_parameters(recurse=False)}
    layer.is_transposed = dense.is_transposed
    layer._parameters = {name: nn.Parameter(one.expand(shape), False) for name, shape in shapes.items()} | own
    try:
        yield
    finally:
        layer._parameters = own


def _idle_names(config: Any, model: nn.Module) -> list[str]:
    """The `target_modules` that can only have been meant for experts' projections, which are no modules."""
    targets = config.target_modules if isinstance(config.target_modules, list | set | tuple) else ()
    names = [f".{name}" for name, _ in model.named_modules()]
    meant = (target for target in targets if target.rpartition(".")[2] in _PROJECTIONS)
    return sorted(target for target in meant if not any(name.endswith(f".{target}") for name in names))


def check_not_on_disk(model: nn.Module) -> None:
    """transformers would leave a saved adapter's factors unread there, and peft fails on our checkpoints."""
    if "disk" in (getattr(model, "hf_device_map", None) or {}).values() and any(
        map(_is_quantized, model.modules())
    ):
        raise ValueError(
            'device_map: a saved adapter cannot be added to a block-scaled model that has layers on "disk". '
            "Keep them in memory, or merge the adapter first"
        )


def _check_other_tuner(config: Any, model: nn.Module) -> None:
    if idle := _idle_names(config, model):
        raise ValueError(
            f"target_modules: {idle} match no module, and {type(config).__name__} cannot adapt block-scaled "
            "experts. Use a LoraConfig, or leave those names out"
        )


def _inject_parameters(tuner: Any, peft_config: Any, model: nn.Module, **options: Any) -> Any:
    """By now peft has translated the config, and has changed nothing."""
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    for name, module in model.named_modules():
        for parameter in module._parameters if _is_quantized(module) else ():
            key = f".{name.replace('.base_layer', '')}.{parameter}"
            if key.endswith(targets) and (cause := _obstacle(peft_config, module, parameter)):
                raise ValueError(f"{key[1:]}: {cause}")
    return type(tuner)._inject_parameters(tuner, peft_config=peft_config, model=model, **options)


def _obstacle(config: Any, layer: Any, parameter: str) -> str | None:
    """peft itself refuses dropout, DoRA and the other variants on any parameter, by name."""
    if not (stems := _stems(layer)):
        return "a block-scaled linear layer takes its adapter by target_modules, and not by target_parameters"
    if parameter not in stems:
        return f"of these block-scaled experts, target_parameters can name only {' and '.join(stems)}"
    if config.peft_type != "LORA":
        return f"{type(config).__name__} cannot adapt block-scaled experts. Use a LoraConfig"
    if config.init_lora_weights not in _INITS:
        return f"init_lora_weights: expected one of {_INITS} for experts, got {config.init_lora_weights!r}"
    if layer._shard:
        return (
            "an adapter cannot go on experts that are sharded. Add it before fully_shard, and load the model "
            "with no tp_size or ep_size"
        )
    return None
