"""`gemm` and a layer's product, on the parts of their operands (see `quantizers`), on any device.

Their tensors are (a, b, sfa, sfb, a_global, b_global, alpha, bias), as `Buffers` has them after C and amax.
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
from gemm_amax._core import formats, heuristics, validation
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import Amax, Epilogue, Extent, Operand, Problem, ProductStrides
from gemm_amax_kernels.config.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import BF16, F32, FORMATS


class Options(NamedTuple):
    a_format: str | None
    b_format: str
    out_dtype: torch.dtype
    fast: bool
    amax: Amax
    has_factor: bool = False
    activations: str | None = None  # the format that a plain `a` is to be quantized to
    frugal: bool = False


def _extent(factor: TensorDesc | None) -> Extent:
    return Extent.ABSENT if factor is None else Extent.ONE if factor.numel == 1 else Extent.EACH_ROW


class _Family:
    """All that does not change with the rows of A, so that a new M is quick to plan."""

    def __init__(self, fields: Signature, options: Options, a_dtype: torch.dtype, a_global: Extent) -> None:
        b, sfb, b_global, alpha, bias = map(describe, fields)
        format, output = FORMATS[options.b_format], formats.number_of(options.out_dtype)
        _, self.k = validation.check_parts("b", format, b, sfb, b_global)
        self.batch_rank, self.l, self.n = len(b.shape) - 2, math.prod(b.shape[:-2]), b.shape[-2]
        self.device = _routes.supported_device(b.device, "gemm")
        self.b_strides = Strides(b.shape[-1], self.n * b.shape[-1])
        # TMA stores whole rows only if each starts on a multiple of 16 bytes.
        self.c_line = Bytes(padded_line(self.n * output.bits // 8))
        self.is_fit = fitting.is_fit(b, sfb, b_global, self.n, self.l) and all(
            each.is_contiguous for each in (alpha, bias) if each
        )
        terms = (
            _extent(b_global),
            options.has_factor,
            _extent(alpha),
            bias and formats.number_of(bias.dtype),
        )
        self.b, self.epilogue = Operand.of(format), Epilogue(output, options.amax, a_global, *terms)
        self.wishes = (options.fast, options.frugal)
        self.quantize_first: str | None = None  # to this format, if no route can on its way
        self.a = self._describe_a(options, a_dtype)
        self.routes = _routes.load(self.device.arch, Problem, self.a, self.b, self.epilogue, *self.wishes)
        self.is_fit &= bool(options.a_format) or (
            not self.a.blocking and formats.dtype_of(self.a.number) == a_dtype
        )
        self.takes_a_bound = self.l == 1 and all(route.takes_a_bound for route in self.routes)

    def _describe_a(self, options: Options, dtype: torch.dtype) -> Operand:
        if options.a_format:
            return Operand.of(FORMATS[options.a_format])
        number = formats.number_of(dtype)
        if not options.activations:
            return Operand(BF16 if number == F32 else number)  # float16 could overflow
        format = FORMATS[options.activations]
        rounded = Operand(number, rounded_to=format)
        if _routes.serving(self.device.arch, Problem, rounded, self.b, self.epilogue, *self.wishes):
            return rounded
        self.quantize_first = format.name
        if format.has_global_scale:
            self.epilogue = self.epilogue._replace(a_global=Extent.EACH_ROW)
        return Operand.of(format)

    def problem(self, m: int) -> Problem:
        """As it is once the tensors are fitted to it."""
        a_line, c_line = Bytes(self.k * self.a.number.bits // 8), self.c_line
        strides = ProductStrides(
            Strides(a_line, Bytes(m * a_line)), self.b_strides, Strides(c_line, Bytes(m * c_line))
        )
        return Problem(Sizes(m, self.n, self.k, self.l), strides, self.a, self.b, self.epilogue, *self.wishes)

    def plan_up_to(self, bound: int) -> Plan:
        return _routes.plan(self.problem(bound)._replace(m_is_a_bound=True), self.device, self.routes)


class Multiplier:
    """A plan for tensors of one signature, and what it takes to run it."""

    _family: _Family | None = None  # if its plans serve many M, and need no copies

    def __init__(self, signature: Signature, options: Options) -> None:
        a_fields, b, sfa_fields, sfb, global_fields, b_global, alpha, bias = signature
        a, sfa, a_global = describe(a_fields), None, None
        if options.a_format:
            sfa, a_global = describe(sfa_fields), describe(global_fields)
            validation.check_parts("a", FORMATS[options.a_format], a, sfa, a_global)
        family = remember(_Family, (b, sfb, b_global, alpha, bias), options, a.dtype, _extent(a_global))
        m = math.prod(a.shape[family.batch_rank : -1])
        validation.check_limits(Sizes(m, family.n, family.k, family.l))
        self._m, self._fit = m, None
        has_k = options.a_format or a.shape[-1] == family.k
        if not (family.is_fit and has_k and fitting.is_fit(a, sfa, a_global, m, family.l)):
            quantizer = Quantizer(a, family.quantize_first, "UP", True) if family.quantize_first else None
            self._fit = functools.partial(fitting.fit, family.problem(m), quantizer)
        padded_n = family.c_line // options.out_dtype.itemsize
        shape = (*a.shape[:-1], padded_n)
        self._c = (shape, contiguous_strides(shape), options.out_dtype, a.device, family.device.ordinal)
        self._columns = None if family.n == padded_n else slice(family.n)
        # A layer meets a new M with each prompt. `run_layer` gives its plan the true one.
        if options.frugal and m and family.takes_a_bound and not (self._fit or self._columns):
            self.plan = remember(_Family.plan_up_to, family, heuristics.bound_of_rows(m))
            self._family = family
        else:
            self.plan = _routes.plan(family.problem(m), family.device, family.routes)

    def for_other_rows(self, fields: Any) -> "Multiplier | None":
        """A short cut for a layer's input that differs only in its rows. None if it needs a closer look."""
        shape, strides, _, _, misalignment = fields
        m = math.prod(rows := tuple(shape)[:-1])
        if not self._family or misalignment or not 0 < m <= validation.LARGEST_SIZE:
            return None
        if strides != contiguous_strides((*rows, self._family.k)):
            return None
        other, c = object.__new__(Multiplier), (*rows, self._family.n)
        plan = remember(_Family.plan_up_to, self._family, heuristics.bound_of_rows(m))
        vars(other).update(vars(self), _m=m, _c=(c, contiguous_strides(c), *self._c[2:]), plan=plan)
        return other

    def run(
        self, tensors: Sequence[Any], amax: Tensor | None = None, factor: float = 1.0, c: Tensor | None = None
    ) -> Tensor:
        """Returns `c`, which must be aligned, if the kernel can write there. Otherwise a new C."""
        if self._fit:
            tensors = self._fit(tensors)
        if c is None or self._columns:
            c = torch_compat.empty(*self._c)
        self.plan.run((c, amax, *tensors), factor)
        return c[..., self._columns].clone(memory_format=torch.contiguous_format) if self._columns else c

    def run_layer(self, tensors: Sequence[Any], at: list[int]) -> Tensor:
        """For a layer's (input, elements, scales, global scale, bias), and their addresses."""
        a, b, sfb, b_global, bias = tensors
        if self._fit or self._columns:
            return self.run((a, b, None, sfb, None, b_global, None, bias))
        c = torch_compat.empty(*self._c)
        addresses = (c.data_ptr(), 0, at[0], at[1], 0, at[2], 0, at[3], 0, at[4], self._m)
        self.plan.run((c, None, a, b, None, sfb, None, b_global, None, bias), 1.0, addresses)
        return c


def gemm(
    passed: Passed,
    out_dtype: torch.dtype,
    fast: bool,
    a_format: str | None,
    b_format: str,
    factor: float,
    c: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tensors, signature, _ = passed
    options = Options(a_format, b_format, out_dtype, fast, Amax.FRESH, factor != 1)
    amax = tensors[1].new_empty((), dtype=torch.float32)
    return remember(Multiplier, signature, options).run(tensors, amax, factor, c), amax


def layer_multiplier(signature: Any, format: str, activations: str | None, fast: bool) -> Multiplier:
    a, b, sfb, b_global, bias = signature
    options = Options(None, format, a[2], fast, Amax.UNWANTED, False, activations, frugal=True)
    return Multiplier((a, b, None, sfb, None, b_global, None, bias), options)


def differ_only_in_rows(old: Any, new: Any) -> bool:
    """Of two signatures of a layer's tensors."""
    (shape, _, dtype, device, _), given = old[0], new[0]
    return (shape[-1:], dtype, device) == (given[0][-1:], given[2], given[3]) and old[1:] == new[1:]


def linear(passed: Passed, *options: Any) -> Tensor:
    return remember(layer_multiplier, passed[1], *options).run_layer(passed[0], passed[2])
