"""A model as a series of blocks. One that lies on the CPU visits the batches' device for its work."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gemm_amax._calibrate.batches import home, moved

# Each block, with the stack that it is a member of.
Stacks = dict[nn.Module, nn.Module | None]


def find(model: nn.Module, layers: Collection[nn.Module] = ()) -> Stacks:
    """The members of its outermost stacks. A linear layer or one of `layers` that is in none stands alone."""
    found = dict(_outermost(model, layers))
    inner = {each for block in found for each in block.modules() if each is not block}
    return {block: stack for block, stack in found.items() if block not in inner}


def _outermost(module: nn.Module, layers: Collection[nn.Module]) -> Iterator[tuple[nn.Module, Any]]:
    if module in layers or isinstance(module, nn.Linear):
        yield module, None
        return
    for child in module.children():
        is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if not (is_called and isinstance(module, nn.ModuleList | nn.Sequential)):
            yield from _outermost(child, layers)
        elif list(child.parameters()):
            yield child, module


@contextlib.contextmanager
def intercepted(modules: Iterable[nn.Module], function: Callable[..., Any]) -> Iterator[None]:
    """`function(module, forward, args, kwargs)` runs in place of each `forward`, which no hook can skip."""

    def call(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(module, forward, args, kwargs)

    own = {module: vars(module).get("forward") for module in modules}
    try:
        for module in own:
            vars(module)["forward"] = functools.partial(call, module, module.forward)
        yield
    finally:
        for module, forward in own.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": forward} if forward else {})


@contextlib.contextmanager
def visiting(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards it has its own tensors again, so nothing is copied back."""
    tables: list[Any] = [table for each in block.modules() for table in (each._parameters, each._buffers)]
    own = [dict(table) for table in tables]
    try:
        for table in tables if home(block).type == "cpu" else ():
            table.update({name: each.to(device) for name, each in table.items() if each is not None})
        yield
    finally:
        for table, tensors in zip(tables, own, strict=True):
            table.update(tensors)


def call_on(device: torch.device, block: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
    origin = home(block)
    with visiting(block, device):
        if home(block) == origin:
            return forward(*args, **kwargs)
        args, kwargs = moved((args, kwargs), device)
        return moved(forward(*args, **kwargs), origin)
