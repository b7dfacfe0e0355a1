"""A product on the parts of its operands (see `quantizers`), on any device: from their signature to a plan.

Its tensors are (a, b, sfa, sfb, a_global, b_global, alpha, bias), and then the groups' ends and the bound on
C if it is not basic. That is their order in `Buffers`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from api_base import torch_compat
from api_base.gate import Passed, Signature
from api_base.tensors import TensorDesc, contiguous_strides, describe, padded_line
from gemm_amax import _routes
from gemm_amax._api import fitting
from gemm_amax._api.quantizers import Quantizer
from gemm_amax._core import formats, validation
from gemm_amax._core.plan import Plan, bounds_ahead, remember
from gemm_amax._core.problem import (
    ANY,
    Amax,
    Epilogue,
    Extent,
    GemmProblem,
    Grouping,
    Operand,
    ProductStrides,
)
from gemm_amax_kernels.config.arguments import Activation, Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import BF16, F32, FORMATS


class Options(NamedTuple):
    a_format: str | None
    b_format: str
    out_dtype: torch.dtype
    precision: str
    amax: Amax
    has_factor: bool = False
    activations: str | None = None  # the format that a plain `a` is to be quantized to
    frugal: bool = False
    activation: Activation = Activation()
    out_format: str | None = None
    groups: Grouping | None = None


def extent_of(factor: TensorDesc | None, is_of_experts: bool = False) -> Extent:
    if factor is None or factor.numel == 1:
        return Extent.ONE if factor else Extent.ABSENT
    return Extent.EACH_EXPERT if is_of_experts and factor.shape[1:] == (1, 1) else Extent.EACH_ROW


def _kind(arch: str, options: Options, a_dtype: torch.dtype, a_global: Extent, *others: Any) -> GemmProblem:
    """From the descriptions of B's global scale, alpha and the bias."""
    (b_global, alpha, bias, *_), format = others, FORMATS.get(options.out_format or "")
    output = format.element if format else formats.number_of(options.out_dtype)
    factors = (a_global, extent_of(b_global, bool(options.groups)), options.has_factor, extent_of(alpha))
    bias = bias and formats.number_of(bias.dtype)
    epilogue = Epilogue(output, options.amax, *factors, bias, options.activation, format)

    def with_a(a: Operand) -> GemmProblem:
        b = Operand.of(FORMATS[options.b_format])
        return GemmProblem(ANY, ANY, a, b, epilogue, options.precision, options.frugal, options.groups)

    if options.a_format:
        return with_a(Operand.of(FORMATS[options.a_format]))
    number = formats.number_of(a_dtype)
    if not options.activations:
        return with_a(Operand(BF16 if number == F32 else number))  # float16 could overflow
    activations = FORMATS[options.activations]
    if _routes.planner(arch, rounded := with_a(Operand(number, rounded_to=activations))).candidates:
        return rounded
    if activations.has_global_scale:  # No candidate quantizes A on its way, so that comes first.
        epilogue = epilogue._replace(a_global=Extent.EACH_ROW)
    return with_a(Operand.of(activations))


class Template:
    """All of a product that does not change with the rows of A, so that a new M is quick to plan."""

    def __init__(self, fields: Signature, options: Options, a_dtype: torch.dtype, a_global: Extent) -> None:
        b, sfb, b_global, *others = map(describe, fields)
        _, self.k = validation.check_parts("b", FORMATS[options.b_format], b, sfb, b_global)
        self.options, self.l, self.n = options, math.prod(b.shape[:-2]), b.shape[-2]
        self.device = _routes.supported_device(b.device, "grouped_gemm" if options.groups else "gemm")
        self.kind = kind = _kind(self.device.arch, options, a_dtype, a_global, b_global, *others)
        self.planner, self.is_basic = _routes.planner(self.device.arch, kind), kind.is_basic

        self.batch_rank, self.matrices = (0, 1) if kind.groups else (len(b.shape) - 2, self.l)
        b_rows = self.l * self.n if kind.groups else self.n
        self.columns = self.n >> options.activation.is_gated
        self.b_strides = Strides(b.shape[-1], b_rows * b.shape[-1])
        line = self.columns * kind.epilogue.output.bits // 8
        # TMA stores whole rows only if each starts on a multiple of 16 bytes. A fused epilogue needs none.
        self.c_line = Bytes(padded_line(line) if self.is_basic else line)
        takes_a_bound = all(candidate.takes_a_bound for candidate in self.planner.candidates)
        self.takes_a_bound = options.frugal and self.l == 1 and takes_a_bound and self.c_line == line

        has_a = options.a_format or (not kind.a.blocking and formats.dtype_of(kind.a.number) == a_dtype)
        if kind.epilogue.b_global == Extent.EACH_EXPERT:
            b_global, others = None, [b_global, *others]
        are_dense = all(each.is_contiguous for each in others if each)
        self.is_fit = has_a and are_dense and fitting.is_fit(b, sfb, b_global, b_rows, self.matrices)

    def takes(self, a: TensorDesc, sfa: Any, a_global: Any, m: int) -> bool:
        """With no copy."""
        has_k = self.options.a_format or a.shape[-1] == self.k
        return bool(self.is_fit and has_k and fitting.is_fit(a, sfa, a_global, m, self.matrices))

    def problem(self, m: int, is_a_bound: bool = False) -> GemmProblem:
        """As it is once the tensors are fitted to it."""
        a_line, c_line = Bytes(self.k * self.kind.a.number.bits // 8), self.c_line
        strides = ProductStrides(
            Strides(a_line, Bytes(m * a_line)), self.b_strides, Strides(c_line, Bytes(m * c_line))
        )
        return GemmProblem._make((Sizes(m, self.n, self.k, self.l), strides, *self.kind[2:-1], is_a_bound))

    def plan(self, m: int, is_a_bound: bool = False) -> Plan | None:
        """None for what has to be composed from basic products."""
        if self.is_basic:
            return self.planner.plan(self.problem(m, is_a_bound), self.device)
        return None if self.batch_rank else self.planner.find(self.problem(m), self.device)

    @functools.cached_property
    def _bounded_plans(self) -> dict[int, Plan | None]:
        bounds = bounds_ahead(_routes.bound_of_rows)
        return {bound: self.planner.find(self.problem(bound, True), self.device) for bound in bounds}

    def bounded_plan(self, m: int) -> Plan | None:
        """For a layer, which gives the plan its true M in each call."""
        bound = _routes.bound_of_rows(m)
        return self._bounded_plans.get(bound) or remember(Template.plan, self, bound, True)


class Product:
    """A plan for tensors of one signature, and what it takes to run it."""

    def __init__(self, template: Template, a: TensorDesc, sfa: Any = None, a_global: Any = None) -> None:
        self.template, options, rows = template, template.options, a.shape[:-1]
        self._m = m = math.prod(rows[template.batch_rank :])
        if template.is_basic:
            validation.check_limits((m, template.n, template.k, template.l))
        self.fit = None
        if not template.takes(a, sfa, a_global, m):
            quantized_to = options.activations if template.kind.a.blocking else None
            quantizer = Quantizer(a, quantized_to, "UP", True) if quantized_to else None
            self.fit = functools.partial(fitting.fit, template.problem(m), quantizer)
        shape = (*rows, template.c_line // options.out_dtype.itemsize)
        self._c = (shape, contiguous_strides(shape), options.out_dtype, a.device, template.device.ordinal)
        self._columns = None if template.columns == shape[-1] else slice(template.columns)
        is_bounded = m and template.takes_a_bound and not self.fit
        self.plan: Any = template.bounded_plan(m) if is_bounded else template.plan(m)

    def run(
        self, tensors: Sequence[Any], amax: Tensor | None = None, factor: float = 1.0, c: Tensor | None = None
    ) -> Tensor:
        """Of a basic one. Returns `c`, which must be aligned, if the kernel can write there, or a new C."""
        if self.fit:
            tensors = self.fit(tensors)
        if c is None or self._columns:
            c = torch_compat.empty(*self._c)
        self.plan.run((c, amax, *tensors), factor)
        return c[..., self._columns].clone(memory_format=torch.contiguous_format) if self._columns else c

    def run_layer(self, tensors: Sequence[Any], at: list[int]) -> Tensor:
        """For a layer's (input, elements, scales, global scale, bias), and their addresses."""
        a, b, sfb, b_global, bias = tensors
        if self.fit or self._columns:
            return self.run((a, b, None, sfb, None, b_global, None, bias))
        c = torch_compat.empty(*self._c)
        addresses = (c.data_ptr(), 0, at[0], at[1], 0, at[2], 0, at[3], 0, at[4], self._m)
        self.plan.run((c, None, a, b, None, sfb, None, b_global, None, bias), 1.0, addresses)
        return c


def _template_and_a(signature: Signature, options: Options) -> tuple[Template, TensorDesc, Any, Any]:
    a_fields, b, sfa_fields, sfb, global_fields, *others = signature
    a, sfa, a_global = describe(a_fields), None, None
    if options.a_format:
        sfa, a_global = describe(sfa_fields), describe(global_fields)
        validation.check_parts("a", FORMATS[options.a_format], a, sfa, a_global)
    return remember(Template, (b, sfb, *others), options, a.dtype, extent_of(a_global)), a, sfa, a_global


def prepare(signature: Signature, options: Options) -> Product:
    return Product(*_template_and_a(signature, options))


def for_a_chain(signature: Signature, options: Options) -> tuple[Plan | None, float]:
    """A grouped plan for up to these rows, if one needs no copy, and the µs that it should take."""
    template, a, sfa, a_global = _template_and_a(signature, options)
    problem, planner = template.problem(a.shape[0], is_a_bound=True), template.planner
    choice = template.takes(a, sfa, a_global, a.shape[0]) and planner.choose(problem, template.device)
    if not (choice and choice.candidate.takes_a_bound):
        return None, math.inf
    return planner.carry_out(choice, problem, template.device), choice.microseconds


def gemm(
    passed: Passed,
    out_dtype: torch.dtype,
    precision: str,
    a_format: str | None,
    b_format: str,
    factor: float,
    c: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tensors, signature, _ = passed
    options = Options(a_format, b_format, out_dtype, precision, Amax.FRESH, factor != 1)
    amax = tensors[1].new_empty((), dtype=torch.float32)
    return remember(prepare, signature, options).run(tensors, amax, factor, c), amax


def for_a_layer(signature: Any, format: str, activations: str | None, precision: str) -> Product:
    """From the signature of (input, elements, scales, global scale, bias)."""
    a, b, sfb, b_global, bias = signature
    options = Options(None, format, a[2], precision, Amax.UNWANTED, False, activations, frugal=True)
    return prepare((a, b, None, sfb, None, b_global, None, bias), options)
