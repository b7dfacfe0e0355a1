"""A linear layer's call. It belongs to no module: whoever has a weight keeps one `Linear` beside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import gate
from api_base.tensors import describe
from gemm_amax._api import backward, gradients, ops, product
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

# The weight's format, the layer's `activations` and `precision`, and the weight's K.
Settings = tuple[str, str | None, str, int]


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
        settings = (weight.format, activations, precision, weight._k)
        if not torch.compiler.is_dynamo_compiling() and (y := self.repeat(tensors, settings)) is not None:
            return y
        if not isinstance(input, Tensor):
            _check(tensors, settings)
        input = in_autocast_dtype("input", input)
        tensors = (input, *tensors[1:])
        if not gradients.are_needed(input, bias):
            return self._multiply(tensors, settings)
        with torch.no_grad():
            y = self._multiply(tensors, settings)
        return backward.attach(y, input, weight, bias)

    def repeat(self, tensors: Sequence[Any], settings: Any) -> Tensor | None:
        """One guard stands for all that `run` asks torch. In a model, each question takes a microsecond."""
        if repeated := self._repeated:
            known, prepared, lookalikes, has_gradient = repeated
            if settings == known and not (has_gradient and torch.is_grad_enabled()):
                addresses = lookalikes.addresses(tensors)
                return prepared.run_layer(tensors, addresses) if addresses else None
        return None

    def _multiply(self, tensors: Sequence[Any], settings: Settings) -> Tensor:
        if gate.is_watched() or not (passed := gate.inspect(tensors)):
            _check(tensors, settings)
            return _linear(*tensors, *settings[:3])
        return self.launch(passed, settings)

    def launch(self, passed: gate.Passed, settings: Any) -> Tensor:
        tensors, signature, addresses = passed
        (input, *_, bias), (known, latest, prepared) = tensors, self._latest
        if settings != known or signature != latest:
            if settings == known and _differ_only_in_rows(latest, signature):
                prepared = remember(_for_input, prepared.template, signature[0])
            else:
                if settings[3:]:  # An op's caller has done so, and gives no K.
                    _check(tensors, settings)
                prepared = remember(product.for_a_layer, signature, *settings[:3])
            self._latest, self._repeated = (settings, signature, prepared), None
        elif not (input.requires_grad or torch.is_autocast_enabled(input.device.type)):
            has_gradient = bias is not None and bias.requires_grad
            self._repeated = settings, prepared, gate.Lookalikes(tensors, addresses), has_gradient
        return prepared.run_layer(tensors, addresses)


def _of_compiled_code(weight: int) -> Linear:
    """By the weight's `id`. That is only a hint, since a `Linear` checks each call."""
    return Linear()


_linear = ops.define(
    "linear(Tensor input, Tensor weight, Tensor scales, Tensor? global_scale, Tensor? bias, str format, "
    "str? activations, str precision) -> Tensor",
    lambda passed, *settings: remember(_of_compiled_code, id(passed[0][1])).launch(passed, settings),
    lambda input, weight, *others: input.new_empty((*input.shape[:-1], weight.shape[0])),
    lambda tensors, settings: remember(_of_compiled_code, id(tensors[1])).repeat(tensors, settings),
)


def _for_input(template: product.Template, fields: Any) -> product.Product:
    return product.Product(template, describe(fields))


def _differ_only_in_rows(old: Any, new: Any) -> bool:
    (shape, _, dtype, device, _), given = old[0], new[0]
    return (shape[-1:], dtype, device) == (given[0][-1:], given[2], given[3]) and old[1:] == new[1:]


def _check(tensors: Sequence[Any], settings: Settings) -> None:
    (input, elements, _, _, bias), (format, activations, precision, k) = tensors, settings
    check_tensor("input", input, WIDE_DTYPES)
    if input.shape[-1] != k:
        raise ValueError(f"input: expected shape (..., {k}), got {tuple(input.shape)}")
    check_options(format, activations, precision)
    check_device("input", input, elements.device)
    check_bias("bias", bias, tuple(elements.shape[:-1]), input.device)
