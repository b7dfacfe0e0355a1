"""`layer.Steps` that plan what they are asked to run, for a `chain`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from api_base.launches import Launches
from api_base.tensors import TensorDesc, contiguous_strides
from gemm_amax._api import product, routing
from gemm_amax._api.activation import Activation, as_numbers
from gemm_amax._api.experts import layer
from gemm_amax._api.quantizers import part_shapes
from gemm_amax._core import formats
from gemm_amax._core.problem import Amax, Buffers, Choices, Grouping
from gemm_amax_kernels.config.formats import FORMATS

# A call's numbers: null, the tokens, the choices, the given addresses, the intermediate ones, and y's.
FIRST_GIVEN = 3
_ROUTING_MICROSECONDS = 3.5  # what sorting and combining add to few tokens, on an H200


class Value(NamedTuple):
    """`place` is among those numbers. A block-scaled one has `scales`, in the format of the activations."""

    desc: Any
    place: int
    scales: Any = None


_NULL, _TOKENS, _CHOICES = (Value(None, place) for place in range(FIRST_GIVEN))
Matrix = tuple[str, Sequence[Value]]  # its format, and its four tensors


class UnplannableError(Exception):
    """A step would need a copy, or is not all kernels."""


class Sorting:
    """The rows are sorted by expert first. A call may have fewer tokens than are planned for."""

    def __init__(self, given: Sequence[TensorDesc], settings: layer.Settings) -> None:
        self._device, self._first_place = given[0].device, FIRST_GIVEN + len(given)
        self._settings, self._products = settings, 0
        self.results: list[TensorDesc] = []
        self.steps: list[tuple[Launches, itemgetter]] = []
        self.microseconds = 0.0

    def _new(self, dtype: torch.dtype, *shape: int) -> Value:
        self.results.append(TensorDesc(shape, contiguous_strides(shape), dtype, self._device))
        return Value(self.results[-1], self._first_place + len(self.results) - 1)

    def _add(self, plan: Any, *buffers: Value | None) -> None:
        if not isinstance(plan, Launches):
            raise UnplannableError
        self.steps.append((plan, itemgetter(*((each or _NULL).place for each in buffers))))

    def _multiply(
        self, rows: Value, matrix: Matrix, options: dict[str, Any], choices: Choices | None, **buffers: Value
    ) -> None:
        """`buffers` has C and the ends."""
        (format, (b, sfb, whole, bias)), settings = matrix, self._settings
        given = Buffers(
            a=rows,
            b=b,
            sfa=rows.scales,
            sfb=sfb,
            b_global=whole,
            bias=bias,
            amax=None,
            rows=_CHOICES,
            **buffers,
        )
        a_format, rounded_to = (settings.activations, None) if rows.scales else (None, settings.activations)
        options |= {"activations": rounded_to, "groups": Grouping(self._products > 0, choices)}
        whole_options = product.Options(
            a_format, format, precision=settings.precision, amax=Amax.UNWANTED, **options
        )
        signature = tuple(each and each.desc for each in given[2:11])
        plan, microseconds = product.for_a_chain(signature, whole_options)
        self._add(plan, *given)
        self._products, self.microseconds = self._products + 1, self.microseconds + microseconds

    def scatter(self, x: Value, index: Value, matrix: Matrix) -> tuple[Value, Value, Value]:
        experts, rows = matrix[1][0].desc.shape[0], self._new(x.desc.dtype, index.desc.numel, x.desc.shape[1])
        ends, positions = self._new(torch.int32, experts), self._new(torch.int32, *index.desc.shape)
        plan = routing.plan_scatter((x.desc, index.desc), experts, has_a_bound=True)
        self._add(plan, x, index, rows, ends, positions, _TOKENS, _CHOICES)
        self.microseconds += _ROUTING_MICROSECONDS
        return rows, ends, positions

    def up(
        self, rows: Value, matrix: Matrix, ends: Value, activation: Activation, dtype: torch.dtype
    ) -> Value:
        numbers = as_numbers(activation)
        shape = (rows.desc.shape[0], matrix[1][0].desc.shape[1] >> numbers.is_gated)
        options: dict[str, Any] = {"out_dtype": dtype, "activation": numbers}
        options |= layer.inner_form(self._settings, shape[1], dtype)
        if format := options.get("out_format"):
            stored, scale_bytes, _ = part_shapes(shape, FORMATS[format])
            c = self._new(torch.uint8, *stored)._replace(scales=self._new(torch.uint8, *scale_bytes))
        else:
            c = self._new(options["out_dtype"], *shape)
        self._multiply(rows, matrix, options, self._choices(ends), c=c, sfc=c.scales, ends=ends)
        return c

    def _choices(self, ends: Value) -> Choices | None:
        return None

    def down(self, inner: Value, matrix: Matrix, ends: Value, dtype: torch.dtype) -> Any:
        c = self._new(dtype, inner.desc.shape[0], matrix[1][0].desc.shape[1])
        self._multiply(inner, matrix, {"out_dtype": dtype}, None, c=c, ends=ends)
        return c

    def combine(self, rows: Any, positions: Value, weights: Value, dtype: torch.dtype) -> Value:
        y = self._new(dtype, positions.desc.shape[0], rows.desc.shape[1])
        plan = routing.plan_combine((rows.desc, positions.desc, weights.desc), dtype, in_a_chain=True)
        self._add(plan, rows, positions, weights, y, _TOKENS)
        return y


class Choosing(Sorting):
    """In two launches, which take the router's choices as they come. The second also combines."""

    def scatter(self, x: Value, index: Value, matrix: Matrix) -> tuple[Value, Value, Value]:
        return x._replace(desc=x.desc._replace(shape=(index.desc.numel, x.desc.shape[1]))), index, index

    def _choices(self, ends: Value) -> Choices:
        return Choices(ends.desc.shape[1], ends.desc.dtype.itemsize)

    def down(self, inner: Value, matrix: Matrix, ends: Value, dtype: torch.dtype) -> Any:
        return inner, matrix

    def combine(self, rows: Any, positions: Value, weights: Value, dtype: torch.dtype) -> Value:
        inner, matrix = rows
        y = self._new(dtype, positions.desc.shape[0], matrix[1][0].desc.shape[1])
        choices = self._choices(positions)._replace(weight=formats.number_of(weights.desc.dtype))
        self._multiply(
            inner, matrix, {"out_dtype": dtype}, choices, c=y, ends=positions, routing_weights=weights
        )
        return y
