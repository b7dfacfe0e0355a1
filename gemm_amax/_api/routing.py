"""From a router's choices to rows in the order of their experts, and back.

A choice's position is its row, or -1 for an expert outside [0, E). Rows past the last end may hold anything.
"""

from typing import Any

import torch
from torch import Tensor

from api_base import checks
from api_base.gate import Passed, Signature
from api_base.tensors import aligned, describe
from gemm_amax import _routes
from gemm_amax._api.arguments import WIDE_DTYPES
from gemm_amax._core import formats
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import ACTIVATED_TYPES, ActivateProblem, CombineProblem, ScatterProblem
from gemm_amax_kernels.config.arguments import Activation

_WHO = "BlockScaledExperts"


def empty_scattered(x: Tensor, index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, the groups' ends, and the positions."""
    rows = x.new_empty((index.shape[0] * index.shape[1], x.shape[1]))
    return rows, x.new_empty(experts, dtype=torch.int32), x.new_empty(index.shape, dtype=torch.int32)


def empty_combined(rows: Tensor, positions: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((positions.shape[0], rows.shape[1]), dtype=dtype)


def plan_scatter(signature: Signature, experts: int, has_a_bound: bool = False) -> Plan:
    x, index = map(describe, signature)
    checks.shape("x", x, (index.shape[0], x.shape[-1]))
    checks.dtype("index", index, (torch.int32, torch.int64))
    (tokens, k), row_bytes = index.shape, x.shape[1] * x.dtype.itemsize
    problem = ScatterProblem((tokens, k, row_bytes, experts), None, index.dtype.itemsize, has_a_bound)
    return _routes.plan(problem, _routes.supported_device(x.device, _WHO))


def scatter(passed: Passed, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    (x, index), signature, _ = passed
    plan, results = remember(plan_scatter, signature, experts), empty_scattered(x, index, experts)
    plan.run((aligned(x), index.contiguous(), *results))
    return results


def plan_combine(signature: Signature, dtype: torch.dtype, in_a_chain: bool = False) -> Plan:
    rows, positions, weights = map(describe, signature)
    checks.dtype("rows", rows, WIDE_DTYPES)
    checks.dtype("positions", positions, (torch.int32,))
    checks.shape("rows", rows, (positions.numel, rows.shape[-1]))
    checks.shape("weights", weights, positions.shape)
    row, weight, output = map(formats.number_of, (rows.dtype, weights.dtype, dtype))
    sizes = (positions.shape[0], positions.shape[1], rows.shape[1] * rows.dtype.itemsize)
    problem = CombineProblem(
        sizes, None, row, weight, output, follows_a_product=in_a_chain, has_a_bound=in_a_chain
    )
    return _routes.plan(problem, _routes.supported_device(rows.device, _WHO))


def combine(passed: Passed, dtype: torch.dtype) -> Tensor:
    (rows, positions, weights), signature, _ = passed
    plan, sums = remember(plan_combine, signature, dtype), empty_combined(rows, positions, weights, dtype)
    plan.run((aligned(rows), positions.contiguous(), weights.contiguous(), sums))
    return sums


def empty_activated(
    values: Tensor, positions: Tensor, weights: Tensor, dtype: torch.dtype, *numbers: Any
) -> Tensor:
    return values.new_empty(
        (values.shape[0], values.shape[1] // (1 + Activation(*numbers).is_gated)), dtype=dtype
    )


def empty_gradients(values: Tensor, positions: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Of the values, and of the weights."""
    return values.new_empty(values.shape), values.new_empty(positions.shape, dtype=torch.float32)


def _plan_activate(signature: Signature, dtype: torch.dtype, activation: Activation) -> Plan:
    values, positions, weights, *grads = map(describe, signature)
    columns = values.shape[-1] >> activation.is_gated
    checks.dtype("positions", positions, (torch.int32,))
    checks.shape("values", values, (positions.numel, columns << activation.is_gated))
    checks.shape("weights", weights, positions.shape)
    for grad in grads:
        checks.shape("grad", grad, (positions.numel, columns))
    value, result, weight = map(formats.number_of, (values.dtype, dtype, weights.dtype))
    expected = "float32, or bfloat16 like the results"
    checks.require((value, result) in ACTIVATED_TYPES, "values", expected, f"{values.dtype} and {dtype}")
    sizes = (positions.numel, values.shape[1] * values.dtype.itemsize)
    problem = ActivateProblem(sizes, None, value, result, bool(grads), weight, activation)
    return _routes.plan(problem, _routes.supported_device(values.device, _WHO))


def activate(passed: Passed, dtype: torch.dtype, *numbers: Any) -> Tensor:
    """Each row's activation, times the weight of its choice."""
    (values, positions, weights), signature, _ = passed
    plan = remember(_plan_activate, signature, dtype, Activation(*numbers))
    results = empty_activated(values, positions, weights, dtype, *numbers)
    plan.run((aligned(values), positions.contiguous(), weights.contiguous(), results))
    return results


def activate_backward(passed: Passed, *numbers: Any) -> tuple[Tensor, Tensor]:
    (values, positions, weights, grad), signature, _ = passed
    plan = remember(_plan_activate, signature, grad.dtype, Activation(*numbers))
    results = empty_gradients(values, positions)
    plan.run((aligned(values), positions.contiguous(), weights.contiguous(), aligned(grad), *results))
    return results
