"""A product with groups, an activation or a block-scaled C. Where no candidate takes it, passes compose it.

Its result is C's three parts, of which a plain C uses the first, and amax.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import gate
from api_base.device import CPU
from api_base.gate import Passed
from gemm_amax._api import activation as activations
from gemm_amax._api import batching, product, quantizers
from gemm_amax._api.parts import Parts
from gemm_amax._core.plan import remember
from gemm_amax._core.problem import Amax, Grouping
from gemm_amax_kernels.config.arguments import Activation
from gemm_amax_kernels.config.formats import FORMATS, FP8_BLOCK
from gemm_amax_kernels.config.narrow import LANE_COLUMNS

Results = tuple[Tensor, Tensor, Tensor, Tensor]
_NAMES = ("a", "b", "a_scales", "b_scales", "a_global", "b_global", "alpha", "bias", "offs", "out_amax")


def empty_results(a: Tensor, b: Tensor, dtype: torch.dtype, format: str | None, is_gated: int) -> Results:
    shape, amax = (*a.shape[:-1], b.shape[-2] // (1 + is_gated)), b.new_empty((), dtype=torch.float32)
    if format is None:
        return b.new_empty(shape, dtype=dtype), b.new_empty(0), b.new_empty(0), amax
    return *quantizers.empty_parts(b, quantizers.part_shapes(shape, FORMATS[format])), amax


def multiply(passed: Passed, a_format: str | None, b_format: str, factor: float, *others: Any) -> Results:
    (tensors, signature, _), (dtype, format, precision, *numbers) = passed, others
    a, b, *_, ends, _ = tensors
    if format == FP8_BLOCK.name:  # Its blocks are wider than what an epilogue has of a row.
        c, _, _, amax = multiply(passed, a_format, b_format, factor, torch.float32, None, precision, *numbers)
        return *quantizers.quantize(gate.admit(("c", "out_amax"), (c, None)), format, "UP"), amax
    whole = (None, False, Activation(*numbers), format, None if ends is None else Grouping())
    options = product.Options(a_format, b_format, dtype, precision, Amax.FRESH, factor != 1, *whole)
    prepared = remember(product.prepare, signature, options)
    if prepared.plan is None or prepared.template.is_basic:  # The op can be called for a basic one.
        return _by_passes(tensors, options, factor, prepared.template)
    c, sfc, c_global, amax = results = empty_results(a, b, dtype, format, options.activation.is_gated)
    values = c.shape[:-1].numel() * prepared.template.columns
    if format and sfc.numel() * FORMATS[format].blocking.size != values:
        sfc.zero_()  # the padding
    prepared.plan.run((c, amax, *(prepared.fit(tensors) if prepared.fit else tensors), sfc, c_global), factor)
    return results


def _by_passes(
    tensors: Sequence[Any], options: product.Options, factor: float, template: product.Template
) -> Results:
    *operands, ends, bound = tensors
    if ends is None:
        sums = _basic_sums(operands, options, factor)
    elif template.device.arch == CPU:
        sums = _group_by_group(operands, ends, options, factor)
    else:
        sums = _grouped_sums(operands, ends, options, factor, template)
    dtype = torch.float32 if options.out_format else options.out_dtype
    c, amax = activations.finish(sums, activations.from_numbers(options.activation), dtype)
    if options.out_format is None:
        return c.contiguous(), tensors[1].new_empty(0), tensors[1].new_empty(0), amax
    return *quantizers.quantize(gate.admit(("c", "out_amax"), (c, bound)), options.out_format, "UP"), amax


def _basic_sums(operands: Sequence[Any], options: product.Options, factor: float) -> Tensor:
    kind = (options.precision, options.a_format, options.b_format, factor)
    return product.gemm(gate.admit(_NAMES[: len(operands)], operands), torch.float32, *kind)[0]


def _group_by_group(operands: Sequence[Any], ends: Tensor, options: product.Options, factor: float) -> Tensor:
    a, b, sfa, sfb, a_global, b_global, alpha, bias = operands
    tokens = Parts.checked("a", a, sfa, a_global, format=options.a_format)
    weights = Parts.checked("b", b, sfb, b_global, format=options.b_format)
    sums = b.new_zeros((len(a), b.shape[1]), dtype=torch.float32)
    for expert, rows in batching.on_the_host(ends, len(a)):
        sides = zip(tokens.take(rows)[:3], weights.take(expert)[:3], strict=True)
        own = (*(part for pair in sides for part in pair), alpha, bias if bias is None else bias[expert])
        sums[rows] = _basic_sums(own, options, factor)
    return sums


def _grouped_sums(
    operands: Sequence[Any], ends: Tensor, options: product.Options, factor: float, template: product.Template
) -> Tensor:
    """By a kernel, which stores four columns at a time, so any other N takes a copy of B."""
    a, b, sfa, sfb, a_global, b_global, alpha, bias = operands
    m, (experts, n, _) = len(a), b.shape
    if not (m and b.numel()):
        own = batching.expert_of_each_row(batching.sensible_ends(ends, m), m)
        sums = b.new_zeros((experts + 1, n), dtype=torch.float32)
        sums[:experts] = 0 if bias is None else bias
        return sums[own]
    if n % LANE_COLUMNS:
        columns = torch.arange(n + -n % LANE_COLUMNS, device=b.device).clamp_(max=n - 1)
        weights = Parts.checked("b", b, sfb, b_global, format=options.b_format)
        b, sfb, b_global, _ = weights.take(slice(None), columns)
        alpha, bias = (
            each if each is None or each.shape[-1] < n else each[..., columns] for each in (alpha, bias)
        )
    elif not template.kind.epilogue.is_fused:
        raise NotImplementedError(f"the sizes {(m, n, template.k, experts)} are beyond the kernels")
    passed = gate.admit(_NAMES, (a, b, sfa, sfb, a_global, b_global, alpha, bias, ends, None))
    formats = (options.a_format, options.b_format)
    return multiply(passed, *formats, factor, torch.float32, None, options.precision, *Activation())[0][:, :n]
