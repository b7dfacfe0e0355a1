"""The steps of a layer of experts as ops on tensors, in autograd's graph."""

from typing import Any

import torch
from torch import Tensor

from gemm_amax._api import backward, gradients
from gemm_amax._api.activation import Activation, columns_after
from gemm_amax._api.experts import adapters, layer, routed
from gemm_amax._api.experts.layer import Matrix, Settings, inner_form, operand_dtype
from gemm_amax._api.experts.routed import Order
from gemm_amax._api.gemm import grouped_gemm
from gemm_amax._api.quantize import quantize
from gemm_amax._tensor.tensor import plain


class Eager:
    """`layer.Steps` for an input of this `dtype`. An `Order` stands for both the ends and the positions.

    The first product applies the activation if it `is_fused`. A gradient or an adapter needs them apart.
    """

    def __init__(self, settings: Settings, dtype: torch.dtype, is_fused: bool) -> None:
        self._settings, self._dtype, self._is_fused = settings, dtype, is_fused

    def scatter(self, x: Tensor, index: Tensor, matrix: Matrix) -> tuple[Any, Any, Any]:
        rows, order = routed.scatter(x, index, matrix.weight.shape[0])
        return rows, order, order

    def up(
        self, rows: Tensor, matrix: Matrix, order: Order, activation: Activation, dtype: torch.dtype
    ) -> Any:
        settings = self._settings
        if self._is_fused:
            output = inner_form(settings, columns_after(activation, matrix.weight.shape[1]), dtype)
            return self._multiply(rows, matrix, order.ends, activation=activation, **output)
        values = self._product(rows, matrix, order.ends, torch.float32)
        if settings.activate:
            return settings.activate(values, self._dtype)
        return routed.activate(
            values, order, None, activation, torch.float32 if settings.activations else self._dtype
        )

    def down(self, inner: Any, matrix: Matrix, order: Order, dtype: torch.dtype) -> Any:
        outer, own = self._product(inner, matrix, order.ends, dtype), self._settings.after_down
        if own is None:
            return outer
        # The unused rows' gradients must not reach the parameters of the model's code.
        is_used = torch.arange(outer.shape[0], device=outer.device) < order.ends[-1:]
        return torch.where(is_used[:, None], own(outer, order.ends, self._dtype), 0)

    def combine(self, rows: Any, order: Order, weights: Tensor, dtype: torch.dtype) -> Tensor:
        return routed.combine(rows, order, weights, dtype)

    def _product(self, x: Any, matrix: Matrix, ends: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.no_grad():
            product = self._multiply(x, matrix, ends, out_dtype=dtype)
        if isinstance(x, Tensor) and gradients.are_needed(x, matrix.bias):
            product = backward.attach(product, x, matrix.weight, matrix.bias, ends, dtype=self._dtype)
        return adapters.added(product, x, matrix.adapters, ends)

    def _multiply(self, x: Any, matrix: Matrix, ends: Tensor, **output: Any) -> Any:
        format, precision = self._settings.activations, self._settings.precision
        if isinstance(x, Tensor):
            x = quantize(x, format, per_row=True) if format else x.to(operand_dtype(self._dtype))
        return grouped_gemm(x, matrix.weight, ends, bias=matrix.bias, precision=precision, **output)[0]


class Lean(Eager):
    """For training in bfloat16. The backward pass needs only the values before the activation, in 16 bits.

    The second product is linear, so the routing weights can multiply its input in place of its output. Their
    gradient then comes with the activation's, and the output need not be kept. Its bias is weighted apart.
    """

    def __init__(self, settings: Settings, weights: Tensor) -> None:
        super().__init__(settings, torch.bfloat16, is_fused=False)
        self._weights = weights

    def up(
        self, rows: Tensor, matrix: Matrix, order: Order, activation: Activation, dtype: torch.dtype
    ) -> Any:
        values = self._product(rows, matrix, order.ends, dtype)
        return routed.activate(values, order, self._weights, activation, dtype)

    def down(self, inner: Any, matrix: Matrix, order: Order, dtype: torch.dtype) -> Any:
        weight, bias, added = matrix
        return self._product(inner, Matrix(weight, None, added), order.ends, dtype), bias

    def combine(self, rows: Any, order: Order, weights: Tensor, dtype: torch.dtype) -> Tensor:
        outer, bias = rows
        y = routed.combine(outer, order, None, dtype)
        if bias is None:
            return y
        is_chosen = order.experts[..., None] == torch.arange(bias.shape[0], device=bias.device)
        shares = torch.where(is_chosen, weights[..., None], 0).sum(1)
        return torch.addmm(y, shares.to(dtype), bias.to(dtype))


def _may_be_lean(settings: Settings, dtype: torch.dtype) -> bool:
    """float16 could overflow. Quantized activations and "invariant" keep the roundings of a fused call."""
    is_plain = not (settings.activate or settings.after_down or settings.activations)
    return is_plain and dtype == torch.bfloat16 and settings.precision != "invariant"


def run(
    x: Tensor, index: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, settings: Settings
) -> Tensor:
    is_adapted = layer.is_adapted(gate_up, down)
    is_fused = not (settings.activate or is_adapted or gradients.are_needed(x, gate_up.bias, down.bias))
    is_lean = not is_fused and _may_be_lean(settings, x.dtype)
    steps: Any = Lean(settings, weights) if is_lean else Eager(settings, x.dtype, is_fused)
    gate_up, down = [Matrix(plain(weight), bias, added) for weight, bias, added in (gate_up, down)]
    return layer.run(steps, x, index, weights, gate_up, down, settings.activation, x.dtype)
