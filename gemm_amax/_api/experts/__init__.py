"""A layer of experts' call. It belongs to no module: whoever has the weights keeps one `Experts` beside them.

`layer` has the steps. `eager` takes them one by one, with the gradients of `routed` and `adapters`. Where it
can, `chain` runs what `planning` has made of them all at once, and compiled code gets there by an `op`.
"""

from typing import Any

import torch
from torch import Tensor

from api_base import gate
from gemm_amax._api import gradients
from gemm_amax._api.arguments import (
    WIDE_DTYPES,
    check_bias,
    check_device,
    check_options,
    check_tensor,
    in_autocast_dtype,
)
from gemm_amax._api.experts import adapters, chain, eager, op
from gemm_amax._api.experts.layer import Adapter, Matrix, Settings, is_adapted

__all__ = ["Adapter", "Experts", "Matrix", "Settings"]


class Experts:
    """A call like its latest one needs no checks but the gate's. Threads may share one."""

    _latest: tuple[Any, chain.Chain | None] = (None, None)  # what that call was like, and its plans

    def run(
        self, x: Tensor, index: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, settings: Settings
    ) -> Tensor:
        call = (x, index, weights)
        if not gate.is_watched() and (y := self._by_chain(call, gate_up, down, settings)) is not None:
            return y
        _check(*call, gate_up, down, settings)
        x = in_autocast_dtype("hidden_states", x)
        if _has_more_steps(gate_up, down, settings) or gradients.are_needed(
            x, weights, gate_up.bias, down.bias
        ):
            return eager.run(x, index, weights, gate_up, down, settings)
        return op.run(x, index, weights, gate_up, down, settings)

    def _by_chain(self, call: Any, gate_up: Matrix, down: Matrix, settings: Settings) -> Tensor | None:
        """None if anything but the first product's epilogue has to come between the launches."""
        if _has_more_steps(gate_up, down, settings):
            return None
        passed = gate.inspect((*call, *op.parts(gate_up), *op.parts(down)))
        if not passed or gradients.are_needed(*passed[0]) or torch.is_autocast_enabled("cuda"):
            return None
        likeness = (passed[1], (gate_up.weight.format, down.weight.format), settings)
        known, plans = self._latest  # read once, since another thread may replace it
        if known != likeness:
            x, index, weights = call
            _check(x, index, weights, gate_up, down, settings)
            plans = chain.find(*likeness)
            self._latest = likeness, plans
        return plans.run(passed) if plans else None


def _has_more_steps(gate_up: Matrix, down: Matrix, settings: Settings) -> bool:
    """Than a chain and the op know of."""
    return settings.activate is not None or settings.after_down is not None or is_adapted(gate_up, down)


def _check(
    x: Tensor, index: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, settings: Settings
) -> None:
    device, hidden = down.weight._elements.device, gate_up.weight._k
    for name, tensor, dtypes in (
        ("hidden_states", x, WIDE_DTYPES),
        ("top_k_index", index, (torch.int32, torch.int64)),
        ("top_k_weights", weights, WIDE_DTYPES),
    ):
        check_tensor(name, tensor, dtypes)
        check_device(name, tensor, device)
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ValueError(f"hidden_states: expected shape (T, {hidden}), got {tuple(x.shape)}")
    if index.dim() != 2 or index.shape[0] != x.shape[0]:
        raise ValueError(f"top_k_index: expected shape ({len(x)}, k), got {tuple(index.shape)}")
    if weights.shape != index.shape:
        expected, got = tuple(index.shape), tuple(weights.shape)
        raise ValueError(f"top_k_weights: expected the shape of top_k_index, {expected}, got {got}")
    for name, matrix in (("gate_up", gate_up), ("down", down)):
        check_options(matrix.weight.format, settings.activations, settings.precision)
        check_bias(f"{name}_bias", matrix.bias, tuple(matrix.weight._elements.shape[:-1]), device)
        adapters.check(f"an adapter of {name}", matrix)
