"""Quantizing and dequantizing on whatever device the tensors are on.

A quantized tensor is three parts here. `elements` is contiguous uint8, with rows padded by zeros to a
multiple of `K_GRANULE` elements. `scales` is flat uint8: the blocked layout of one matrix that has the rows
of all leading dimensions. `whole` is the global scale.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from api_base import checks, gate
from api_base.device import CPU
from api_base.gate import Passed, Signature
from api_base.tensors import ALIGNMENT, TensorDesc, aligned, describe
from gemm_amax import _routes
from gemm_amax._api.arguments import as_row_values
from gemm_amax._core import formats, layouts, validation
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import DequantizeProblem, QuantizeProblem
from gemm_amax._routes.reference import mse
from gemm_amax_kernels.config.arguments import Bytes, Strides
from gemm_amax_kernels.config.formats import ATOM_ROWS, FORMATS, K_GRANULE, Format, Rounding, ceil_div
from gemm_amax_kernels.config.quantize import QuantizeConfig

Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Shapes = tuple[tuple[int, ...], ...]
SQUARES = "SQUARES"  # in place of a rounding: the rows of each atom share their float32 scales


def part_shapes(shape: Sequence[int], format: Format, per_row: bool = False) -> Shapes:
    """Formats with no global scale leave the last part without elements."""
    *leading, k = shape
    row_bytes = ceil_div(k, K_GRANULE) * (K_GRANULE * format.blocking.bits // 8)
    scale_bytes = layouts.blocked_bytes(1, math.prod(leading), format.blocking.scale_bytes(k))
    whole = (*leading, 1) if per_row else ()
    return (*leading, row_bytes), (scale_bytes,), whole if format.has_global_scale else (0,)


def empty_parts(like: torch.Tensor, shapes: Shapes) -> Parts:
    return (
        like.new_empty(shapes[0], dtype=torch.uint8),
        like.new_empty(shapes[1], dtype=torch.uint8),
        like.new_empty(shapes[2], dtype=torch.float32),
    )


class _Reading(NamedTuple):
    """How the kernel reads the values, with strides in elements."""

    rows_per_batch: int
    line: int
    batch: int
    transposed: bool


def _one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these dimensions taken as one, if they can be."""
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    merged = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(steps))
    return (steps[-1][1] if steps else 0) if merged else None


def _in_place(values: TensorDesc) -> _Reading | None:
    """None if the kernel's loads do not fit."""
    shape, strides = values.shape, values.stride
    batch: int | None
    if strides[-1] == 1:
        line, batch, rows_per_batch = _one_stride(shape[:-1], strides[:-1]), 0, 1
        extent, per_load = shape[-1], ALIGNMENT // values.dtype.itemsize
    elif len(shape) > 1 and strides[-2] == 1:
        line, batch, rows_per_batch = strides[-1], _one_stride(shape[:-2], strides[:-2]), shape[-2]
        extent, per_load = rows_per_batch, QuantizeConfig.thread_rows
    else:
        return None
    if line is None or batch is None or extent % per_load or line % per_load or batch % per_load:
        return None
    return None if values.misalignment else _Reading(rows_per_batch, line, batch, strides[-1] != 1)


def _amax(values: torch.Tensor, per_row: bool) -> torch.Tensor:
    if not values.numel():
        return values.new_zeros((*values.shape[:-1], 1) if per_row else (), dtype=torch.float32)
    if per_row:
        return torch.linalg.vector_norm(values.detach(), torch.inf, -1, keepdim=True).float().contiguous()
    return torch.linalg.vector_norm(values.detach(), torch.inf).float()


class Quantizer:
    """`quantize`, for values of one description."""

    def __init__(self, fields: tuple, format_name: str, rounding: str, per_row: bool = False) -> None:
        values, format = describe(fields), FORMATS[format_name]
        rows, k, width = math.prod(values.shape[:-1]), values.shape[-1], values.dtype.itemsize
        self._per_row = per_row and format.has_global_scale
        in_place = _in_place(values)
        self._padding = None if in_place or not values.numel else -k % K_GRANULE
        reading = in_place or _Reading(1, k + -k % K_GRANULE, 0, False)
        problem = QuantizeProblem(
            (rows, k, reading.rows_per_batch),
            Strides(Bytes(reading.line * width), Bytes(reading.batch * width)),
            formats.number_of(values.dtype),
            reading.transposed,
            format,
            Rounding.UP if rounding == SQUARES else Rounding[rounding],
            self._per_row,
            ATOM_ROWS if rounding == SQUARES else 1,
        )
        self._plan = _routes.plan(problem, _routes.supported_device(values.device, "quantize"))
        self._needs_amax, self.shapes = format.has_global_scale, part_shapes(values.shape, format, per_row)

    def run(self, values: torch.Tensor, amax: torch.Tensor | None = None) -> Parts:
        if self._needs_amax and amax is None:
            amax = _amax(values, self._per_row)
        parts = empty_parts(values, self.shapes)
        if self._padding is not None:
            values = aligned(pad(values, (0, self._padding)))
        self._plan.run((values, amax, *parts))
        return parts


class _Searcher(NamedTuple):
    """`quantize` with a search for each scale. It needs no kernel, so it serves any device and layout."""

    format: Format
    per_row: bool

    def run(self, values: torch.Tensor, amax: torch.Tensor | None = None) -> Parts:
        elements, blocked, whole = empty_parts(values, part_shapes(values.shape, self.format, self.per_row))
        if self.format.has_global_scale:
            amax = _amax(values, self.per_row) if amax is None else amax.detach()
            whole.copy_(mse.global_scale(amax).view_as(whole))
        mse.quantize_into(elements, blocked, values.detach(), self.format, whole)
        return elements, blocked, whole


def _quantizer(fields: tuple, format: str, rounding: str, per_row: bool) -> Quantizer | _Searcher:
    if rounding == "MSE":
        return _Searcher(FORMATS[format], per_row)
    return Quantizer(fields, format, rounding, per_row)


def quantize(passed: Passed, format: str, rounding: str, per_row: bool = False) -> Parts:
    """Of (values, amax)."""
    (values, amax), signature, _ = passed
    if per_row and amax is not None:  # the op can be called directly, and its kernel would read on
        amax = as_row_values("amax", amax, values).contiguous()
    return remember(_quantizer, signature[0], format, rounding, per_row).run(values, amax)


def both_shapes(shape: Sequence[int], format: str) -> Shapes:
    """Of the elements and the scales of a matrix, and then of its transpose."""
    checks.one_of("format", format, [name for name, each in FORMATS.items() if each.element.bits == 8])
    checks.require(len(shape) == 2, "x", "a matrix", f"shape {tuple(shape)}")
    return (*part_shapes(shape, FORMATS[format])[:2], *part_shapes(shape[::-1], FORMATS[format])[:2])


def empty_bytes(like: torch.Tensor, shapes: Shapes) -> tuple[torch.Tensor, ...]:
    return tuple(like.new_empty(shape, dtype=torch.uint8) for shape in shapes)


def _plan_both_ways(fields: tuple, format: str) -> tuple[Shapes, Plan | None]:
    """There is a plan only if a kernel can read the matrix where it lies."""
    values = describe(fields)
    shapes, reading = both_shapes(values.shape, format), _in_place(values)
    device = _routes.supported_device(values.device, "quantize")
    if not (values.numel and reading) or reading.transposed or device.arch == CPU:
        return shapes, None
    strides = Strides(Bytes(reading.line * values.dtype.itemsize), Bytes(0))
    (rows, k), number = values.shape, formats.number_of(values.dtype)
    problem = QuantizeProblem(
        (rows, k, 1), strides, number, False, FORMATS[format], Rounding.UP, both_ways=True
    )
    return shapes, _routes.plan(problem, device)


def quantize_both_ways(passed: Passed, format: str) -> tuple[torch.Tensor, ...]:
    """Of (values,). The parts that `both_shapes` lists have the bits that `quantize` gives."""
    (values,), signature, _ = passed
    shapes, plan = remember(_plan_both_ways, signature[0], format)
    if plan is None:
        both = (
            quantize(gate.admit(("x", "amax"), (each, None)), format, "UP") for each in (values, values.t())
        )
        return tuple(part for parts in both for part in parts[:2])
    parts = empty_bytes(values, shapes)
    plan.run((values, *parts))
    return parts


def _dequantizing_plan(signature: Signature, format_name: str, dtype: torch.dtype) -> tuple[Plan, bool]:
    """And whether it takes a global scale for each row."""
    format = FORMATS[format_name]
    elements, blocked, whole = map(describe, signature)
    sizes = validation.check_parts("the quantized tensor", format, elements, blocked, whole)
    per_row = whole is not None and whole.numel != 1
    problem = DequantizeProblem(sizes, None, format, formats.number_of(dtype), per_row)
    return _routes.plan(problem, _routes.supported_device(elements.device, "dequantize")), per_row


def dequantize(passed: Passed, format: str, dtype: torch.dtype) -> torch.Tensor:
    """Of (elements, scales, whole). The rows keep their padding."""
    (elements, blocked, whole), signature, _ = passed
    plan, per_row = remember(_dequantizing_plan, signature, format, dtype)
    if per_row:
        whole = whole.expand(*elements.shape[:-1], 1).contiguous()
    k = elements.shape[-1] * formats.per_item(FORMATS[format].element)
    values = elements.new_empty((*elements.shape[:-1], k), dtype=dtype)
    plan.run((aligned(elements), blocked.contiguous(), whole, values))
    return values
