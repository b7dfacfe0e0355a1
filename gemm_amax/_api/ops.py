"""The torch custom ops, in `torch.ops.gemm_amax`. They take quantized tensors by their parts.

A call on ordinary tensors skips the dispatcher, also when compiled code makes it. Every other call goes
through it, so that tracers see the op and wrappers can unwrap themselves, and meets the gate behind it.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from api_base import checks, gate, torch_compat
from gemm_amax._api import (
    deepspeed,
    fused,
    product,
    quantizers,
    routing,
    transposed,
    zero_blocks,
)
from gemm_amax._core import formats
from gemm_amax_kernels.config.formats import FORMATS

# `torch.library.custom_op` would wrap each call in more Python than all the rest of it takes.
_LIBRARY = torch.library.Library("gemm_amax", "DEF")


def _getter(indices: list[int]) -> Callable[[Any], Any]:
    """For one index, `itemgetter` would give the item bare."""
    return operator.itemgetter(*indices) if indices[1:] else lambda arguments: (arguments[indices[0]],)


def define(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], shortcut: Any = None
) -> Callable[..., Any]:
    """`implementation` takes what the gate gives for the tensors, and the others. `fake` gives shapes.

    A `shortcut` sees the tensors and the others first, and gives the result of a call that it knows, or None.
    """
    name = _LIBRARY.define(schema)
    parameters = re.findall(r"(\w+)\?? (\w+)[,)]", schema)
    names = [parameter for kind, parameter in parameters if kind == "Tensor"]
    tensors_of = _getter([i for i, (kind, _) in enumerate(parameters) if kind == "Tensor"])
    others_of = _getter([i for i, (kind, _) in enumerate(parameters) if kind != "Tensor"])

    def dispatched(*arguments: Any) -> Any:
        return implementation(gate.admit(names, tensors_of(arguments)), *others_of(arguments))

    def shapes(*arguments: Any) -> Any:
        """One tensor on the meta device brings the whole call here, where nothing is computed."""
        first, *rest = tensors_of(arguments)
        for other_name, other in zip(names[1:], rest, strict=True):
            if other is not None:
                checks.same_device({names[0]: first, other_name: other})
        return fake(*arguments)

    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == len(parameters):
            tensors, rest = tensors_of(arguments), others_of(arguments)
            if shortcut and (result := shortcut(tensors, rest)) is not None:
                return result
            if not gate.is_watched() and (passed := gate.inspect(tensors)):
                return implementation(passed, *rest)
        return dispatch(*arguments, **keywords)

    op = getattr(torch.ops.gemm_amax, name).default
    dispatch = torch_compat.intercept(op, call)
    _LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # their callers see to gradients
    torch.library.register_fake(f"gemm_amax::{name}", shapes, lib=_LIBRARY)
    return op


def _fake_quantize(values: Tensor, format: str, rounding: str, amax: Any, per_row: bool) -> quantizers.Parts:
    return quantizers.empty_parts(values, quantizers.part_shapes(values.shape, FORMATS[format], per_row))


def _fake_quantize_both_ways(values: Tensor, format: str) -> tuple[Tensor, ...]:
    return quantizers.empty_bytes(values, quantizers.both_shapes(values.shape, format))


def _fake_dequantize(elements: Tensor, scales: Tensor, whole: Any, format: str, dtype: torch.dtype) -> Tensor:
    k = elements.shape[-1] * formats.per_item(FORMATS[format].element)
    return elements.new_empty((*elements.shape[:-1], k), dtype=dtype)


def _fake_gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype, *others: Any) -> tuple[Tensor, Tensor]:
    return b.new_empty((*a.shape[:-1], b.shape[-2]), dtype=out_dtype), b.new_empty((), dtype=torch.float32)


def _fake_fused_gemm(a: Tensor, b: Tensor, *others: Any) -> fused.Results:
    *_, dtype, format, _, _, is_gated, _, _, _ = others
    return fused.empty_results(a, b, dtype, format, is_gated)


def _fake_input_gradient(grad: Tensor, b: Tensor, offs: Any, sfb: Tensor, whole: Any, format: str) -> Tensor:
    return grad.new_empty((grad.shape[0], b.shape[-1] * formats.per_item(FORMATS[format].element)))


def _fake_matmul_fp8(inp: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return inp.new_empty((inp.shape[0], weight.shape[1]))


quantize = define(
    "quantize(Tensor x, str format, str rounding, Tensor? amax, bool per_row) -> (Tensor, Tensor, Tensor)",
    quantizers.quantize,
    _fake_quantize,
)
quantize_both_ways = define(
    "quantize_both_ways(Tensor x, str format) -> (Tensor, Tensor, Tensor, Tensor)",
    quantizers.quantize_both_ways,
    _fake_quantize_both_ways,
)
dequantize = define(
    "dequantize(Tensor data, Tensor scales, Tensor? global_scale, str format, ScalarType dtype) -> Tensor",
    quantizers.dequantize,
    _fake_dequantize,
)
lower_zero_scales = define(
    "lower_zero_scales(Tensor data, Tensor scales, str format) -> Tensor",
    zero_blocks.lower_scales,
    lambda data, scales, format: scales.new_empty(scales.shape),
)
gemm = define(
    "gemm(Tensor a, Tensor b, ScalarType out_dtype, str precision, Tensor? a_scales, str? a_format, "
    "Tensor b_scales, str b_format, Tensor? a_global, Tensor? b_global, float factor, Tensor? alpha, "
    "Tensor? bias) -> (Tensor, Tensor)",
    product.gemm,
    _fake_gemm,
)
fused_gemm = define(
    "fused_gemm(Tensor a, Tensor b, Tensor? a_scales, str? a_format, Tensor b_scales, str b_format, "
    "Tensor? a_global, Tensor? b_global, float factor, Tensor? alpha, Tensor? bias, Tensor? offs, "
    "Tensor? out_amax, ScalarType out_dtype, str? out_format, str precision, int function, int is_gated, "
    "float slope, float limit, float up_offset) -> (Tensor, Tensor, Tensor, Tensor)",
    fused.multiply,
    _fake_fused_gemm,
)
input_gradient = define(
    "input_gradient(Tensor grad, Tensor b, Tensor? offs, Tensor b_scales, Tensor? b_global, str format) "
    "-> Tensor",
    transposed.multiply,
    _fake_input_gradient,
)
scatter = define(
    "scatter(Tensor x, Tensor index, SymInt experts) -> (Tensor, Tensor, Tensor)",
    routing.scatter,
    routing.empty_scattered,
)
combine = define(
    "combine(Tensor rows, Tensor positions, Tensor weights, ScalarType dtype) -> Tensor",
    routing.combine,
    routing.empty_combined,
)
matmul_fp8 = define(
    "matmul_fp8(Tensor inp, Tensor weight, Tensor scale, SymInt group, bool subnormals) -> Tensor",
    deepspeed.multiply,
    _fake_matmul_fp8,
)
