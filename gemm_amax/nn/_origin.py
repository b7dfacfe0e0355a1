"""What is left of a dense module that a layer has replaced.

The first release left experts, `Conv1D` and `Float8Linear` dense. The states that it stored of such models
have dense weights where today's skeleton has layers, so those layers can turn back.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from api_base import torch_compat


class Origin:
    """`module` has the dense one's class, attributes and children, no hooks, and parameters on meta."""

    def __init__(self, dense: nn.Module) -> None:
        self.module = _like(dense, torch.device("meta"), None)

    def is_dense_in(self, state: Mapping[str, Any], prefix: str) -> bool:
        own = [(state.get(prefix + name), each) for name, each in self.module.named_parameters(recurse=False)]
        return all(
            isinstance(stored, torch.Tensor) and stored.itemsize > 1 and stored.shape == each.shape
            for stored, each in own
        )

    def restore(self, layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        kind = type(self.module).__name__
        warnings.warn(f"The state has dense weights for a {kind}, so it is dense again", stacklevel=2)
        torch_compat.become(layer, _like(self.module, device, dtype))


def _like(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    twin = copy.copy(module)
    vars(twin).update(vars(nn.Module()), training=module.training)
    for name, child in module.named_children():
        twin.add_module(name, child)
    twin._parameters = dict.fromkeys(module._parameters)
    for name, each in module.named_parameters(recurse=False):
        empty = torch.empty(each.shape, dtype=dtype or each.dtype, device=device)
        twin._parameters[name] = nn.Parameter(empty, each.requires_grad)
    return twin
