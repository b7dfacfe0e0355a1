"""Refusing what peft cannot do to a quantized model, before it has changed anything.

peft merges layer by layer, so a block-scaled weight's own refusal would come after dense layers had lost
their adapters. And it finds no parameter for an adapter on our experts, and goes on without one. It asks a
model about neither, so a tuner that takes a model of ours gets these checks in front of its own methods.
"""

import functools
from typing import Any

from torch import nn

from gemm_amax.nn._weight import BlockScaledWeight, sharding


@functools.cache
def watch() -> None:
    """From the first layer on. A tuner registers its model as a child, before it adapts that."""
    nn.modules.module.register_module_module_registration_hook(lambda parent, *_: guard(parent))


def guard(module: Any) -> None:
    """Does nothing unless `module` is one of peft's tuners."""
    if hasattr(type(module), "_check_merge_allowed"):
        vars(module)["_check_merge_allowed"] = functools.partial(_check_merge, module)
        vars(module)["_inject_parameters"] = functools.partial(_inject_parameters, module)


def _is_quantized(module: nn.Module) -> bool:
    return any(isinstance(sharding.local(each), BlockScaledWeight) for each in module._parameters.values())


def _check_merge(tuner: Any) -> None:
    for name, module in tuner.model.named_modules():
        if name.endswith(".base_layer") and _is_quantized(module):
            raise ValueError(
                f"{name.removesuffix('.base_layer')}: an adapter cannot be merged into a block-scaled "
                "weight, since rounding would erase most of it. Keep the adapter as it is, or merge it into "
                "the dense model and quantize that."
            )
    type(tuner)._check_merge_allowed(tuner)


def _inject_parameters(tuner: Any, peft_config: Any, model: nn.Module, **options: Any) -> Any:
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    for name, module in model.named_modules():
        origin = getattr(module, "_origin", None)
        dense = origin.module._parameters if origin and _is_quantized(module) else {}
        own = module._parameters if _is_quantized(module) else {}
        for key in (f".{name}.{parameter}" for parameter in (*dense, *own)):
            if key.endswith(targets):
                raise ValueError(
                    f"{key[1:]}: an adapter cannot go on a block-scaled parameter yet. Target only linear "
                    "modules, or leave the experts dense."
                )
    return type(tuner)._inject_parameters(tuner, peft_config=peft_config, model=model, **options)
