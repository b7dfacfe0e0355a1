"""Measuring the inputs of a model's layers, and rounding their weights by them, one block at a time."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gemm_amax._calibrate import blocks
from gemm_amax._calibrate.batches import Batch, evaluating, home
from gemm_amax._calibrate.feedback import LEAST_TOKENS, Gram, refine
from gemm_amax._calibrate.walk import walk
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn import _dense

Weights = dict[str, BlockScaledTensor]  # by stem


class _LinearInputs:
    gram: Gram | None = None

    @property
    def tokens(self) -> int:
        return int(self.gram.tokens) if self.gram else 0

    def add(self, batch: Batch, input: Tensor) -> None:
        rows = input.reshape(-1, input.shape[-1])
        is_real = batch.real_rows(rows)
        new, old = Gram.of(rows.where(is_real[:, None], 0), is_real.sum()), self.gram
        self.gram = Gram(old.matrix.add_(new.matrix), old.tokens + new.tokens) if old else new

    def grams(self, module: nn.Module, mount: _dense.Mount) -> Iterator[Gram]:
        return iter([self.gram] if self.gram else [])


class _ExpertsInputs:
    """It keeps the tokens, since a matrix for each of hundreds of experts would take far more memory."""

    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, ...]] = []

    @property
    def tokens(self) -> int:
        return sum(len(call[0]) for call in self._calls)

    def add(self, batch: Batch, input: Tensor, experts: Tensor, weights: Tensor, *_: Any) -> None:
        rows, experts, weights = (each.reshape(-1, each.shape[-1]) for each in (input, experts, weights))
        is_real = batch.real_rows(rows)
        self._calls.append((rows[is_real], experts[is_real], weights[is_real]))

    def grams(self, module: Any, mount: _dense.Mount) -> Iterator[Gram]:
        """A token counts as much as the router weights its output."""
        self._calls = [tuple(map(torch.cat, zip(*self._calls, strict=True)))]
        (inputs, experts, weights), first = self._calls[0], _dense.mounts(module)[0]
        bias = getattr(module, first.bias, None)
        for expert, matrix in enumerate(getattr(module, first.attribute)):
            tokens, slots = (experts == expert).nonzero(as_tuple=True)
            rows = inputs[tokens]
            if mount != first:
                rows = rows @ (matrix if first.is_transposed else matrix.T)
                rows = rows if bias is None else rows + bias[expert]
                rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
            yield Gram.of(rows * weights[tokens, slots, None].to(rows.dtype), len(rows))


def _check_whole(layers: Mapping[nn.Module, str]) -> None:
    for module, name in layers.items():
        if any(each.is_meta or type(each) is not nn.Parameter for each in module.parameters()):
            raise ValueError(
                f"calibration: needs whole weights, and those of {name or 'the model'} are sharded, on "
                "the meta device or a tensor subclass. Calibrate before sharding"
            )


def calibrate(
    model: nn.Module,
    layers: Mapping[nn.Module, str],
    batches: list[Batch],
    rounded: Callable[[nn.Module], Weights],
) -> Generator[tuple[nn.Module, Weights], None, None]:
    """Each of `layers` with its weights, which improve on `rounded`'s. The inputs are the dense model's."""
    _check_whole(layers)
    homes = {module: home(module) for module in layers}  # of those that are still to do
    seen: dict[nn.Module, Any] = {}

    def observe(batch: Batch, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        inputs = seen.setdefault(module, _ExpertsInputs() if _dense.is_experts(module) else _LinearInputs())
        inputs.add(batch, *(inspect.signature(forward).bind(*args, **kwargs).args if kwargs else args))
        return forward(*args, **kwargs)

    def watching(block: nn.Module, batch: Batch) -> Any:
        pending = [each for each in block.modules() if each in homes]
        return blocks.intercepted(pending, functools.partial(observe, batch))

    turns = walk(model, blocks.find(model, layers), batches, watching)
    with evaluating(model), contextlib.closing(turns):
        while homes and next(turns, None) is not None:
            for module in [each for each in seen if seen[each].tokens >= LEAST_TOKENS]:
                weights = _refined(module, layers[module], rounded(module), seen.pop(module))
                origin = homes.pop(module)
                yield module, {stem: weight.to(origin) for stem, weight in weights.items()}
    if homes:
        warnings.warn(
            f"calibration gives fewer than {LEAST_TOKENS} tokens to {len(homes)} layer(s), such as "
            f"{layers[next(iter(homes))] or 'the model'}. They are quantized as with rounding='mse'",
            stacklevel=2,
        )
    yield from ((module, rounded(module)) for module in homes)


def _refined(module: nn.Module, name: str, weights: Weights, inputs: Any) -> Weights:
    for mount in _dense.mounts(module):
        dense, grams = mount.arrange(getattr(module, mount.attribute)), inputs.grams(module, mount)
        weights[mount.stem] = refine(name or "the model", weights[mount.stem], dense, grams)
    return weights
