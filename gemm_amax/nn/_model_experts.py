"""Experts in place of a module on transformers' experts interface.

A model may define any gate. If trying it shows it to be one of ours, ours runs. Otherwise the model's does.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gemm_amax._api import batching
from gemm_amax._api.activation import FUNCTIONS, Activation, Gated, activate
from gemm_amax._api.experts import Settings
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._experts import BlockScaledExperts
from gemm_amax.nn._origin import Origin

INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
# From where gelu's two forms differ, to far beyond any limit.
_TRIAL_SIZES = torch.tensor([0.3, 1, 3, 10, 100, 1e4, 1e8], device="cpu")


def interleaved(halves: Tensor, dim: int) -> Tensor:
    """`dim` counts from the end."""
    return halves.unflatten(dim, (2, -1)).transpose(dim - 1, dim).flatten(dim - 1, dim)


def halved(pairs: Tensor, dim: int) -> Tensor:
    return pairs.unflatten(dim, (-1, 2)).transpose(dim - 1, dim).flatten(dim - 1, dim)


class ModelExperts(BlockScaledExperts):
    _origin: Origin

    def __init__(
        self, origin: Origin, gate_up: BlockScaledTensor, down: BlockScaledTensor, **options: Any
    ) -> None:
        dense = origin.module
        found = _equal_activation(dense, gate_up.shape[1])
        super().__init__(gate_up, down, activation=found or (Gated() if dense.has_gate else None), **options)
        self.activation, self._origin = found, origin
        self._modules = dense._modules  # such as a norm, with parameters of its own

    def _settings(self) -> Settings:
        own = self._activate if self.activation is None else None
        norm = self._normalize if getattr(self._origin.module, "has_post_expert_norm", False) else None
        return Settings(self.activation, self.activations, self.precision, own, norm)

    def _activate(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return _models_activation(self._origin.module)(values.to(dtype)).float()

    def _normalize(self, values: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
        dense: Any = self._origin.module
        experts = batching.expert_of_each_row(offs, len(values)).clamp(max=self.num_experts - 1)
        return dense._apply_post_expert_norm(values.to(dtype), experts).to(values.dtype)

    def extra_repr(self) -> str:
        own = f"activation={type(self._origin.module).__name__}'s"
        return super().extra_repr().replace("activation=None", own)


def _models_activation(dense: Any) -> Callable[[Tensor], Tensor]:
    """Of columns in our order."""
    if not dense.has_gate:
        return dense.act_fn
    return (
        (lambda pairs: dense._apply_gate(halved(pairs, -1))) if dense.is_concatenated else dense._apply_gate
    )


def _candidates(dense: Any) -> Iterator[Activation]:
    if not dense.has_gate:
        yield from FUNCTIONS
        return
    numbers = [float(each) for each in vars(dense).values() if type(each) in (int, float) and 0 < each < 1e8]
    for limit, offset in itertools.product([None, *numbers], (0.0, 1.0)):
        yield from (Gated(function, limit=limit, up_offset=offset) for function in FUNCTIONS)
        yield from (Gated(alpha=alpha, limit=limit, up_offset=offset) for alpha in numbers)


@torch.no_grad()
def _equal_activation(dense: Any, columns: int) -> Activation:
    learners = [name for name, child in dense.named_children() if child.state_dict()]
    blind = copy.copy(dense)  # What has parameters may change, so it can equal nothing of ours.
    blind._modules = {name: child for name, child in dense._modules.items() if name not in learners}
    with torch.device("cpu"):
        sizes = _TRIAL_SIZES.repeat(1 + 32 // columns)[:, None]
        trial = sizes * torch.randn(len(sizes), columns, generator=torch.Generator().manual_seed(0))
        try:
            theirs = _models_activation(blind)(trial.clone())
        except AttributeError:
            return None
        # A few columns dismiss most candidates.
        for candidate in _candidates(dense):
            few = activate(trial[:, :8], candidate)
            if _agree(few, theirs[:, : few.shape[1]]) and _agree(activate(trial, candidate), theirs):
                return candidate
    return None


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Two ways to write one function differ in float32 where its terms cancel, by far less than this."""
    scale = theirs.abs().amax(-1, keepdim=True)
    return ours.shape == theirs.shape and bool(((ours - theirs).abs() <= 1e-5 * scale).all())
