"""A product with groups, an activation or a block-scaled C. Where no candidate takes it, passes compose it.

Its result is C's three parts, of which a plain C uses the first, and amax.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from api_base import gate
from api_base.gate import Passed
from gemm_amax._api import activation as activations
from gemm_amax._api import batched_product, product, quantizers
from gemm_amax._core.plan import remember
from gemm_amax._core.problem import Amax, Grouping
from gemm_amax_kernels.config.arguments import Activation
from gemm_amax_kernels.config.formats import FORMATS, FP8_BLOCK

Results = tuple[Tensor, Tensor, Tensor, Tensor]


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
        return _by_passes(tensors, options, factor)
    c, sfc, c_global, amax = results = empty_results(a, b, dtype, format, options.activation.is_gated)
    values = c.shape[:-1].numel() * prepared.template.columns
    if format and sfc.numel() * FORMATS[format].blocking.size != values:
        sfc.zero_()  # the padding
    prepared.plan.run((c, amax, *(prepared.fit(tensors) if prepared.fit else tensors), sfc, c_global), factor)
    return results


def _by_passes(tensors: Sequence[Any], options: product.Options, factor: float) -> Results:
    *operands, ends, bound = tensors
    kind = (options.precision, options.a_format, options.b_format, factor)
    if ends is None:
        sums, _ = product.gemm(gate.admit(batched_product.NAMES, operands), torch.float32, *kind)
    else:
        sums = batched_product.multiply(operands, ends, *kind)
    dtype = torch.float32 if options.out_format else options.out_dtype
    c, amax = activations.finish(sums, activations.from_numbers(options.activation), dtype)
    if options.out_format is None:
        return c.contiguous(), tensors[1].new_empty(0), tensors[1].new_empty(0), amax
    return *quantizers.quantize(gate.admit(("c", "out_amax"), (c, bound)), options.out_format, "UP"), amax
