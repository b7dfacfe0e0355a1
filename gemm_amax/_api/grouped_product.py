"""`grouped_gemm`, on the parts of its operands (see `quantizers`), on any device.

Its tensors are (a, b, offs, sfa, sfb, a_global, b_global, alpha, bias).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from api_base.gate import Passed, Signature
from api_base.tensors import TensorDesc, aligned, describe
from gemm_amax import _routes
from gemm_amax._api import activation as activations
from gemm_amax._api import batched_product
from gemm_amax._core import formats, validation
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import Amax, Epilogue, Extent, GroupedProblem, Operand, ProductStrides
from gemm_amax._core.route import NEVER
from gemm_amax_kernels.common.arguments import Activation, Bytes, Sizes, Strides
from gemm_amax_kernels.common.formats import FORMATS


class _Options(NamedTuple):
    a_format: str | None
    b_format: str
    has_factor: bool
    out_dtype: torch.dtype
    activation: Activation


def multiply(
    passed: Passed,
    a_format: str | None,
    b_format: str,
    factor: float,
    out_dtype: torch.dtype,
    fast: bool,
    *numbers: Any,
) -> tuple[Tensor, Tensor]:
    options = _Options(a_format, b_format, factor != 1, out_dtype, Activation(*numbers))
    if (planned := remember(_plan, passed[1], options)) is None:
        product = batched_product.multiply(passed, fast, a_format, b_format, factor)
        return activations.finish(product, activations.from_numbers(options.activation), out_dtype)
    problem, plan = planned
    (rows, n, _, _), b = problem.sizes, passed[0][1]
    c = b.new_empty((rows, n >> options.activation.is_gated), dtype=out_dtype)
    amax = b.new_empty((), dtype=torch.float32)
    plan.run((c, amax, *_fit(problem, passed[0])), factor)
    return c, amax


def _plan(signature: Signature, options: _Options) -> tuple[GroupedProblem, Plan] | None:
    problem = _describe(signature, options)
    device = _routes.supported_device(describe(signature[1]).device, "grouped_gemm")
    routes = [] if 0 in problem.sizes else _routes.serving(device.arch, GroupedProblem, *problem[2:])
    if all(route.estimate(problem, device) == NEVER for route in routes):
        return None
    return problem, _routes.plan(problem, device)


def _extent(factor: TensorDesc | None) -> Extent:
    if factor is None or factor.numel == 1:
        return Extent.ONE if factor else Extent.ABSENT
    return Extent.EACH_EXPERT if factor.shape[1:] == (1, 1) else Extent.EACH_ROW


def _describe(signature: Signature, options: _Options) -> GroupedProblem:
    """As it is once the tensors are fitted to it."""
    a, b, _, sfa, sfb, a_global, b_global, alpha, bias = map(describe, signature)
    _, k = validation.check_parts("b", FORMATS[options.b_format], b, sfb, b_global)
    if options.a_format:
        validation.check_parts("a", FORMATS[options.a_format], a, sfa, a_global)
    tokens = (
        Operand.of(FORMATS[options.a_format]) if options.a_format else Operand(formats.number_of(a.dtype))
    )
    (experts, n, _), rows, output = b.shape, a.shape[0], formats.number_of(options.out_dtype)
    terms = (
        _extent(a_global),
        _extent(b_global),
        options.has_factor,
        _extent(alpha),
        bias and formats.number_of(bias.dtype),
    )
    lines = (k * tokens.number.bits // 8, b.shape[2], (n >> options.activation.is_gated) * output.bits // 8)
    counts = (rows, experts * n, rows)
    strides = ProductStrides(
        *(Strides(Bytes(line), Bytes(line * count)) for line, count in zip(lines, counts, strict=True))
    )
    weights, epilogue = Operand.of(FORMATS[options.b_format]), Epilogue(output, Amax.FRESH, *terms)
    return GroupedProblem(Sizes(rows, n, k, experts), strides, tokens, weights, epilogue, options.activation)


def _fit(problem: GroupedProblem, tensors: Sequence[Any]) -> list[Any]:
    """In the order of `Buffers`, and then the ends. A layer's tensors need no copy."""
    a, b, offs, sfa, sfb, a_global, b_global, alpha, bias = tensors
    if not problem.a.blocking and a.shape[1] != problem.sizes.k:
        a = pad(a, (0, problem.sizes.k - a.shape[1]))
    if problem.epilogue.b_global == Extent.EACH_ROW:
        b_global = b_global.expand(*b.shape[:2], 1)
    others = [each if each is None else each.contiguous() for each in (a_global, b_global, alpha, bias, offs)]
    return [*(each if each is None else aligned(each) for each in (a, b, sfa, sfb)), *others]
