"""A weight-only layer of experts as its plans in a row, with no tensor and no check between them.

Its tensors are the input, the router's indices and weights, and then for each product the elements, the
scales, the global scale and the bias. The caller has checked them.
"""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from api_base import torch_compat
from api_base.gate import Passed, Signature
from api_base.launches import Launches
from api_base.tensors import TensorDesc, contiguous_strides, describe
from gemm_amax._api import product, routing
from gemm_amax._api.activation import Activation, as_numbers
from gemm_amax._api.experts import layer
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, Grouping

_APART = 256  # bytes: each intermediate result starts a line of L2


class _Value(NamedTuple):
    """`place` is among a call's addresses: null, the given ones, the intermediate ones, and y's."""

    desc: Any
    place: int


_NULL = _Value(None, 0)
_Matrix = tuple[str, Sequence[_Value]]  # its format, and its four tensors


class _Planning:
    """`layer.Steps` that plan what they are asked to run."""

    def __init__(self, given: Sequence[TensorDesc], fast: bool) -> None:
        self._device, self._fast, self._first_place = given[0].device, fast, 1 + len(given)
        self.results: list[TensorDesc] = []
        self.steps: list[tuple[Plan | None, itemgetter]] = []  # None for one that would need a copy

    def _new(self, dtype: torch.dtype, *shape: int) -> _Value:
        self.results.append(TensorDesc(shape, contiguous_strides(shape), dtype, self._device))
        return _Value(self.results[-1], self._first_place + len(self.results) - 1)

    def _add(self, plan: Plan | None, *buffers: _Value) -> None:
        self.steps.append((plan, itemgetter(*(each.place for each in buffers))))

    def scatter(self, x: _Value, index: _Value, matrix: _Matrix) -> tuple[_Value, _Value, _Value]:
        experts, rows = matrix[1][0].desc.shape[0], self._new(x.desc.dtype, index.desc.numel, x.desc.shape[1])
        ends, positions = self._new(torch.int32, experts), self._new(torch.int32, *index.desc.shape)
        self._add(routing.plan_scatter((x.desc, index.desc), experts), x, index, rows, ends, positions)
        return rows, ends, positions

    def up(
        self, rows: _Value, matrix: _Matrix, ends: _Value, activation: Activation, dtype: torch.dtype
    ) -> _Value:
        (format, (b, sfb, whole, bias)), groups = matrix, Grouping(follows_a_product=len(self.steps) > 1)
        options = product.Options(
            None, format, dtype, self._fast, Amax.UNWANTED, activation=as_numbers(activation), groups=groups
        )
        tensors = (rows, b, _NULL, sfb, _NULL, whole, _NULL, bias, ends)
        prepared = product.prepare(tuple(each.desc for each in tensors), options)
        c = self._new(dtype, rows.desc.shape[0], prepared.template.columns)
        self._add(None if prepared.fit else prepared.plan, c, _NULL, *tensors)
        return c

    def down(self, inner: _Value, matrix: _Matrix, ends: _Value, dtype: torch.dtype) -> _Value:
        return self.up(inner, matrix, ends, None, dtype)

    def combine(self, rows: _Value, positions: _Value, weights: _Value, dtype: torch.dtype) -> _Value:
        y = self._new(dtype, positions.desc.shape[0], rows.desc.shape[1])
        plan = routing.plan_combine((rows.desc, positions.desc, weights.desc), dtype, follows_a_product=True)
        self._add(plan, rows, positions, weights, y)
        return y


class Chain:
    def __init__(self, steps: Sequence[tuple[Any, itemgetter]], results: Sequence[TensorDesc]) -> None:
        *between, y = results
        sizes = (each.numel * each.dtype.itemsize for each in between)
        *self._offsets, total = itertools.accumulate((size + -size % _APART for size in sizes), initial=0)
        self._steps, place = steps, (y.device, y.device.index)
        self._y, self._scratch = (y.shape, y.stride, y.dtype, *place), ((total,), (1,), torch.uint8, *place)

    def run(self, passed: Passed) -> Tensor:
        y, scratch = torch_compat.empty(*self._y), torch_compat.empty(*self._scratch)
        start, tensors = scratch.data_ptr(), (*passed[0], y, scratch)
        addresses = (0, *passed[2], *[start + offset for offset in self._offsets], y.data_ptr())
        for plan, buffers in self._steps:
            plan.run(tensors, 1.0, buffers(addresses))
        return y


def plan(signature: Signature, formats: Sequence[str], settings: layer.Settings) -> Chain | None:
    """None if a step would need a copy, or is not all kernels."""
    given = list(map(describe, signature))
    is_dense = all(each.is_contiguous and each.numel for each in given if each)
    if not is_dense or given[0].misalignment or given[0].dtype == torch.float32:
        return None
    x, index, weights, *parts = (_Value(each, place) for place, each in enumerate(given, 1))
    planning = _Planning(given, settings.precision == "fast")
    gate_up, down = (formats[0], parts[:4]), (formats[1], parts[4:])
    layer.run(planning, x, index, weights, gate_up, down, settings.activation, x.desc.dtype)
    is_native = all(isinstance(each, Launches) for each, _ in planning.steps)
    return Chain(planning.steps, planning.results) if is_native else None
