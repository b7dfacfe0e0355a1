"""transformers' decoders, compiled a layer at a time.

A whole model's graph repeats one layer dozens of times, and takes that much longer to compile. Here all
layers share the code of one, and a CUDA graph of the whole step stands in for mode="reduce-overhead".
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from benchmarks import generating, graphs, logits
from benchmarks.compiling import compile_apart
from benchmarks.timing import Call


def _cache_keyword(module: nn.Module) -> str:
    """It differs between releases of transformers 5."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


def _run_layer(layer: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    return type(layer).forward(layer, x, **options)


def _forward(compiled: Any, layer: nn.Module, keyword: str, place: int, x: Tensor, **options: Any) -> Tensor:
    """A layer is given its own part of the cache, so that its code need not know its place."""
    if (cache := options.get(keyword)) is not None:
        options[keyword] = cache.layers[place]
    return compiled(layer, x, options)


def with_compiled_layers(model: nn.Module) -> Any:
    """A copy that shares the model's tensors."""
    copy: Any = logits.shallow_copy(model)
    compiled = compile_apart(_run_layer)
    for place, layer in enumerate(copy.model.layers):
        layer.self_attn.layer_idx = 0
        vars(layer)["forward"] = functools.partial(_forward, compiled, layer, _cache_keyword(layer), place)
    return copy


def _static_cache(model: Any, length: int) -> Any:
    """With no sliding layers: those count in Python, which a graph cannot replay. The mask has the window."""
    from transformers.cache_utils import Cache, StaticLayer

    config = model.config
    cache = Cache(layers=[StaticLayer(length) for _ in range(config.num_hidden_layers)])
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
    return cache


def _tensors(inputs: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]


class Decoding:
    """`generate` after a prompt of one token, so that all its steps have one shape and replay one graph."""

    def __init__(self, model: nn.Module, prompt: Tensor, new_tokens: int) -> None:
        self._model, self._prompt, self._new_tokens = with_compiled_layers(model), prompt, new_tokens
        self._cache = _static_cache(self._model, new_tokens + 1)
        self._options = {_cache_keyword(model): self._cache, "disable_compile": True}
        self._forward = forward = self._model.forward
        self._replay: Call | None = None
        # `generate` reads the signature, to learn what it may pass.
        vars(self._model)["forward"] = functools.wraps(forward)(functools.partial(self._step))

    def __call__(self) -> Any:
        self._cache.reset()
        return generating.greedily(self._model, self._prompt, self._new_tokens, **self._options)

    def _step(self, **inputs: Any) -> object:
        if self._replay is None:
            self._inputs = _pytree.tree_map_only(Tensor, torch.clone, inputs)
            self._replay = graphs.replay(
                lambda each: self._forward(**each), [self._inputs], self._prompt.device
            )
            self._replay()  # Capturing runs the step once more, so the cache must forget this one.
            self._cache.reset()
        for kept, new in zip(_tensors(self._inputs), _tensors(inputs), strict=True):
            kept.copy_(new)
        return self._replay()
