"""`grouped_gemm`, and a `gemm` with an activation, on the parts of their operands (see `quantizers`).

Their tensors are (a, b, offs, sfa, sfb, a_global, b_global, alpha, bias, out_amax). With no `offs`, B has one
expert. The result is C's three parts, of which a plain C uses the first, and amax.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from api_base import gate
from api_base.gate import Passed, Signature
from api_base.tensors import TensorDesc, aligned, describe
from gemm_amax import _routes
from gemm_amax._api import activation as activations
from gemm_amax._api import batched_product, quantizers
from gemm_amax._core import formats, validation
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import Amax, Epilogue, Extent, GroupedProblem, Operand, ProductStrides
from gemm_amax._core.route import NEVER
from gemm_amax_kernels.config.arguments import Activation, Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import FORMATS

Results = tuple[Tensor, Tensor, Tensor, Tensor]


class Options(NamedTuple):
    a_format: str | None
    b_format: str
    has_factor: bool
    out_dtype: torch.dtype
    out_format: str | None
    fast: bool
    activation: Activation
    amax: Amax = Amax.FRESH
    follows_a_product: bool = False  # see `GroupedProblem`


def empty_results(like: Tensor, shape: tuple[int, int], dtype: torch.dtype, format: str | None) -> Results:
    amax = like.new_empty((), dtype=torch.float32)
    if format is None:
        return like.new_empty(shape, dtype=dtype), like.new_empty(0), like.new_empty(0), amax
    return *quantizers.empty_parts(like, quantizers.part_shapes(shape, FORMATS[format])), amax


def multiply(passed: Passed, a_format: str | None, b_format: str, factor: float, *others: Any) -> Results:
    dtype, format, fast, *numbers = others
    options = Options(a_format, b_format, factor != 1, dtype, format, fast, Activation(*numbers))
    if (planned := remember(plan, passed[1], options)) is None:
        return _by_passes(passed[0], options, factor)
    (problem, launches), (_, b, offs, *_, bound) = planned, passed[0]
    shape = (problem.sizes.m, problem.sizes.n >> options.activation.is_gated)
    c, sfc, c_global, amax = results = empty_results(b, shape, dtype, format)
    if format and sfc.numel() * FORMATS[format].blocking.size != shape[0] * shape[1]:
        sfc.zero_()  # the padding
    ends = offs if offs is None else offs.contiguous()
    launches.run((c, amax, *_fit(problem, passed[0]), ends, sfc, c_global, bound), factor)
    return results


def _by_passes(tensors: Sequence[Any], options: Options, factor: float) -> Results:
    product = batched_product.multiply(tensors[:-1], options.fast, options.a_format, options.b_format, factor)
    dtype = torch.float32 if options.out_format else options.out_dtype
    c, amax = activations.finish(product, activations.from_numbers(options.activation), dtype)
    if options.out_format is None:
        return c.contiguous(), tensors[1].new_empty(0), tensors[1].new_empty(0), amax
    return *quantizers.quantize(
        gate.admit(("c", "out_amax"), (c, tensors[-1])), options.out_format, "UP", False
    ), amax


def plan(signature: Signature, options: Options) -> tuple[GroupedProblem, Plan] | None:
    """None if no route takes it."""
    problem = _describe(signature, options)
    device = _routes.supported_device(
        describe(signature[1]).device, "grouped_gemm" if signature[2] else "gemm"
    )
    routes = [] if 0 in problem.sizes else _routes.serving(device.arch, GroupedProblem, *problem[2:])
    if all(route.estimate(problem, device) == NEVER for route in routes):
        return None
    return problem, _routes.plan(problem, device)


def _extent(factor: TensorDesc | None) -> Extent:
    if factor is None or factor.numel == 1:
        return Extent.ONE if factor else Extent.ABSENT
    return Extent.EACH_EXPERT if factor.shape[1:] == (1, 1) else Extent.EACH_ROW


def _describe(signature: Signature, options: Options) -> GroupedProblem:
    """As it is once the tensors are fitted to it."""
    a, b, offs, sfa, sfb, a_global, b_global, alpha, bias, _ = map(describe, signature)
    weights, format = FORMATS[options.b_format], FORMATS.get(options.out_format or "")
    (experts, n, _), (_, k) = b.shape, validation.check_parts("b", weights, b, sfb, b_global)
    if options.a_format:
        validation.check_parts("a", FORMATS[options.a_format], a, sfa, a_global)
    tokens = (
        Operand.of(FORMATS[options.a_format]) if options.a_format else Operand(formats.number_of(a.dtype))
    )
    output, rows = format.element if format else formats.number_of(options.out_dtype), a.shape[0]
    strides = ProductStrides(
        _one_matrix(rows, k * tokens.number.bits // 8),
        _one_matrix(experts * n, b.shape[2]),
        _one_matrix(rows, (n >> options.activation.is_gated) * output.bits // 8),
    )
    factors = (_extent(a_global), _extent(b_global), options.has_factor, _extent(alpha))
    epilogue = Epilogue(output, options.amax, *factors, bias and formats.number_of(bias.dtype))
    kind = (tokens, Operand.of(weights), epilogue, options.activation, format, options.fast, bool(offs))
    return GroupedProblem(Sizes(rows, n, k, experts), strides, *kind, options.follows_a_product)


def _one_matrix(lines: int, line_bytes: int) -> Strides:
    return Strides(Bytes(line_bytes), Bytes(lines * line_bytes))


def _fit(problem: GroupedProblem, tensors: Sequence[Any]) -> list[Any]:
    """In the order of `Buffers`, after C and amax. A layer's tensors need no copy."""
    a, b, _, sfa, sfb, a_global, b_global, alpha, bias, _ = tensors
    if not problem.a.blocking and a.shape[1] != problem.sizes.k:
        a = pad(a, (0, problem.sizes.k - a.shape[1]))
    if problem.epilogue.b_global == Extent.EACH_ROW:
        b_global = b_global.expand(*b.shape[:2], 1)
    terms = [each if each is None else each.contiguous() for each in (a_global, b_global, alpha, bias)]
    return [*(each if each is None else aligned(each) for each in (a, b, sfa, sfb)), *terms]
