"""torch.compile for contenders that run the same function."""

import types
from collections.abc import Callable
from typing import Any

import torch


def compile_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object. With its own, a contender shares no guards or recompile limit."""
    own = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)


def compile_module(module: torch.nn.Module) -> Callable[..., Any]:
    return compile_apart(lambda x: module(x))
