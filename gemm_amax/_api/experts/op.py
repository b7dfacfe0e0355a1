"""A layer of experts with no gradient as one op, so that compiled code makes an eager call's launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import gate
from api_base.gate import Passed
from api_base.tensors import aligned
from gemm_amax._api import ops
from gemm_amax._api.activation import as_numbers, from_numbers
from gemm_amax._api.experts import chain, eager
from gemm_amax._api.experts.layer import Matrix, Settings
from gemm_amax._core.plan import remember
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax_kernels.config.arguments import Activation


def parts(matrix: Matrix) -> tuple[Any, ...]:
    weight, bias, _ = matrix
    return weight._elements, weight._blocked_scales, weight.global_scale, bias


def _matrix(stored: Sequence[Any], format: str, k: int) -> Matrix:
    elements, scales, whole, bias = stored
    return Matrix(BlockScaledTensor(elements, scales, whole, format, k), bias)


def _find(signature: Any, formats: tuple[str, str], others: tuple) -> tuple[chain.Chain | None, Settings]:
    activations, precision, *numbers = others
    settings = Settings(from_numbers(Activation(*numbers)), activations, precision)
    return chain.find(signature, formats, settings), settings


def _run(passed: Passed, up_format: str, down_format: str, *others: Any) -> Tensor:
    x, index, weights, *stored = passed[0]
    plans, settings = remember(_find, passed[1], (up_format, down_format), others)
    if (
        not plans
        and x.is_cuda
        and (dense := gate.inspect((aligned(x), index.contiguous(), weights.contiguous(), *stored)))
    ):
        passed, plans = dense, remember(_find, dense[1], (up_format, down_format), others)[0]
    if plans:
        return plans.run(passed)
    inner = stored[0].shape[1] >> as_numbers(settings.activation).is_gated
    gate_up, down = _matrix(stored[:4], up_format, x.shape[1]), _matrix(stored[4:], down_format, inner)
    with torch.no_grad():
        return eager.run(x, index, weights, gate_up, down, settings)


_experts = ops.define(
    "experts(Tensor x, Tensor index, Tensor weights, Tensor up, Tensor up_scales, Tensor? up_global, "
    "Tensor? up_bias, Tensor down, Tensor down_scales, Tensor? down_global, Tensor? down_bias, "
    "str up_format, str down_format, str? activations, str precision, int function, int is_gated, "
    "float slope, float limit, float up_offset) -> Tensor",
    _run,
    lambda x, *others: x.new_empty(x.shape),
)


def run(
    x: Tensor, index: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, settings: Settings
) -> Tensor:
    options = (gate_up.weight.format, down.weight.format, settings.activations, settings.precision)
    return _experts(
        x, index, weights, *parts(gate_up), *parts(down), *options, *as_numbers(settings.activation)
    )
