"""A linear layer's call. It belongs to no module: whoever has a weight keeps one `Linear` beside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import gate
from api_base.tensors import describe
from gemm_amax._api import ops, product
from gemm_amax._api.arguments import (
    WIDE_DTYPES,
    check_bias,
    check_device,
    check_options,
    check_tensor,
    in_autocast_dtype,
)
from gemm_amax._core.plan import remember
from gemm_amax._tensor.tensor import BlockScaledTensor

# The weight's format and K, and the layer's `activations` and `precision`.
Settings = tuple[str, int, str | None, str]


class Linear:
    """It checks only what has changed since its latest call. Threads may share one."""

    # Its latest call's settings, signature and product. Once that call has come twice, also what knows it
    # again, and whether its bias has a gradient. Each is read once in a call, and replaced whole.
    _latest: tuple[Any, Any, Any] = (None, None, None)
    _repeated: tuple[Settings, product.Product, gate.Lookalikes, bool] | None = None

    def run(
        self,
        input: Tensor,
        weight: BlockScaledTensor,
        bias: Tensor | None = None,
        activations: str | None = None,
        precision: str = "exact",
    ) -> Tensor:
        tensors = (input, weight._elements, weight._blocked_scales, weight.global_scale, bias)
        settings = (weight.format, weight._k, activations, precision)
        # One guard stands for all the questions below. In a model, where the CPU's caches are cold, each
        # call into torch that this spares is worth a microsecond.
        if not torch.compiler.is_dynamo_compiling() and (repeated := self._repeated):
            known, prepared, lookalikes, has_gradient = repeated
            if (
                settings == known
                and not (has_gradient and torch.is_grad_enabled())
                and (addresses := lookalikes.addresses(tensors))
            ):
                return prepared.run_layer(tensors, addresses)
        if not isinstance(input, Tensor):
            _check(tensors, settings)
        input = in_autocast_dtype("input", input)
        tensors = (input, *tensors[1:])
        if torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)):
            _check(tensors, settings)
            return _WithGradient.apply(*tensors, settings, self)
        return self._multiply(tensors, settings)

    def _multiply(self, tensors: Sequence[Any], settings: Settings) -> Tensor:
        format, _, activations, precision = settings
        if gate.is_watched() or not (passed := gate.inspect(tensors)):
            _check(tensors, settings)
            return ops.linear(*tensors, format, activations, precision)
        (input, *_, bias), signature, addresses = passed
        known, latest, prepared = self._latest
        if settings != known or signature != latest:
            if settings == known and _differ_only_in_rows(latest, signature):
                prepared = remember(_for_input, prepared.template, signature[0])
            else:
                _check(tensors, settings)
                prepared = remember(product.for_a_layer, signature, format, activations, precision)
            self._latest, self._repeated = (settings, signature, prepared), None
        elif not (input.requires_grad or torch.is_autocast_enabled(input.device.type)):
            has_gradient = bias is not None and bias.requires_grad
            self._repeated = settings, prepared, gate.Lookalikes(tensors, addresses), has_gradient
        return prepared.run_layer(tensors, addresses)


def _for_input(template: product.Template, fields: Any) -> product.Product:
    return product.Product(template, describe(fields))


def _differ_only_in_rows(old: Any, new: Any) -> bool:
    (shape, _, dtype, device, _), given = old[0], new[0]
    return (shape[-1:], dtype, device) == (given[0][-1:], given[2], given[3]) and old[1:] == new[1:]


def _check(tensors: Sequence[Any], settings: Settings) -> None:
    (input, elements, _, _, bias), (format, k, activations, precision) = tensors, settings
    check_tensor("input", input, WIDE_DTYPES)
    if input.shape[-1] != k:
        raise ValueError(f"input: expected shape (..., {k}), got {tuple(input.shape)}")
    check_options(format, activations, precision)
    check_device("input", input, elements.device)
    check_bias("bias", bias, tuple(elements.shape[:-1]), input.device)


class _WithGradient(torch.autograd.Function):
    """The gradient of a dense layer with the dequantized weight. It passes straight through x's rounding."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        elements: Tensor,
        scales: Tensor,
        whole: Any,
        bias: Any,
        settings: Settings,
        call: Linear,
    ) -> Tensor:
        ctx.save_for_backward(elements, scales, whole)
        ctx.kind = settings[:2]
        # Autograd forbids changing a view made here in place, as an activation function may.
        return call._multiply((x, elements, scales, whole, bias), settings).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = grad @ BlockScaledTensor(*ctx.saved_tensors, *ctx.kind).dequantize(grad.dtype)
        if ctx.needs_input_grad[4]:
            bias_grad = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return x_grad, None, None, None, bias_grad, None, None
