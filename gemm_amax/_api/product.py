"""`gemm` and a layer's product, on the parts of their operands (see `quantizers`), on any device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from api_base.gate import Signature
from api_base.tensors import TensorDesc, aligned, describe, padded_line
from gemm_amax import _routes
from gemm_amax._api.quantizers import Quantizer
from gemm_amax._core import formats, layouts, validation
from gemm_amax._core.plan import remember
from gemm_amax._core.problem import Amax, Epilogue, Extent, Operand, Problem, ProductStrides
from gemm_amax_kernels.common.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.common.formats import ATOM_ROWS, BF16, F32, FORMATS

Fit = Callable[[Sequence[Any]], Sequence[Any]]


class Inputs(NamedTuple):
    """Tensors or their descriptions, as `Buffers` has them after C and amax. A plain `a` has no scales."""

    a: Any
    b: Any
    sfa: Any
    sfb: Any
    a_global: Any
    b_global: Any
    alpha: Any
    bias: Any


class Options(NamedTuple):
    a_format: str | None
    b_format: str
    out_dtype: torch.dtype
    fast: bool
    amax: Amax
    has_factor: bool = False
    activations: str | None = None  # the format that a plain `a` is to be quantized to


def _extent(factor: TensorDesc | None) -> Extent:
    return Extent.ABSENT if factor is None else Extent.ONE if factor.numel == 1 else Extent.EACH_ROW


def _dense(rows: int, line: int) -> Strides:
    return Strides(Bytes(line), Bytes(rows * line))


def _describe_problem(given: Inputs, options: Options) -> Problem:
    """As it is once the tensors are fitted to it."""
    b_format, b_shape = FORMATS[options.b_format], given.b.shape
    m, n, l = math.prod(given.a.shape[len(b_shape) - 2 : -1]), b_shape[-2], math.prod(b_shape[:-2])
    k = b_shape[-1] * formats.per_item(b_format.element)
    a_global = _extent(given.a_global)
    if name := options.a_format or options.activations:
        a = Operand(FORMATS[name].element, FORMATS[name].blocking)
        a_global = Extent.EACH_ROW if options.activations and FORMATS[name].has_global_scale else a_global
    else:
        number = formats.number_of(given.a.dtype)
        a = Operand(BF16 if number == F32 else number)  # float16 could overflow
    output, bias = formats.number_of(options.out_dtype), given.bias and formats.number_of(given.bias.dtype)
    terms = (a_global, _extent(given.b_global), options.has_factor, _extent(given.alpha), bias)
    # TMA stores whole rows only if each starts on a multiple of 16 bytes.
    c_strides = _dense(m, padded_line(n * output.bits // 8))
    strides = ProductStrides(_dense(m, k * a.number.bits // 8), _dense(n, b_shape[-1]), c_strides)
    b, epilogue = Operand(b_format.element, b_format.blocking), Epilogue(output, options.amax, *terms)
    return Problem(Sizes(m, n, k, l), strides, a, b, epilogue, options.fast)


def _by_batch(blocked: Tensor | None, operand: Operand, rows: int, sizes: Sizes) -> Tensor | None:
    """The kernels want each matrix of a batch to start a new atom."""
    if blocked is None or operand.blocking is None:
        return None
    blocks = sizes.k // operand.blocking.size
    return aligned(layouts.regroup(blocked, (1, sizes.l * rows), (sizes.l, rows), blocks))


def _for_each_row(whole: Tensor | None, elements: Tensor) -> Tensor | None:
    return (
        whole if whole is None or whole.numel() == 1 else whole.expand(*elements.shape[:-1], 1).contiguous()
    )


def _fitter(given: Inputs, options: Options, problem: Problem) -> Fit | None:
    """What copies the tensors into the form that the problem describes. None if they have it."""
    m, n, k, l = sizes = problem.sizes
    quantizer = remember(Quantizer, given.a, options.activations, "UP", True) if options.activations else None
    plain = None if problem.a.blocking else formats.dtype_of(problem.a.number)
    is_ready = (
        not quantizer
        and (plain is None or (given.a.dtype == plain and given.a.shape[-1] == k))
        and (l == 1 or (n % ATOM_ROWS == 0 and (plain is not None or m % ATOM_ROWS == 0)))
        and (not given.a_global or given.a_global.numel in (1, l * m))
        and (not given.b_global or given.b_global.numel in (1, l * n))
        and all(each is None or each.is_contiguous for each in given)
        and not any(each and each.misalignment for each in given[:4])
    )

    def fit(tensors: Sequence[Any]) -> Sequence[Any]:
        a, b, sfa, sfb, a_global, b_global, *others = tensors
        if quantizer:
            a, sfa, whole = quantizer.run(a)
            a_global = whole if problem.epilogue.a_global else None
        elif plain:
            a = a.to(plain) if a.shape[-1] == k else pad(a.to(plain), (0, k - a.shape[-1]))
        blocked = _by_batch(sfa, problem.a, m, sizes), _by_batch(sfb, problem.b, n, sizes)
        wholes = _for_each_row(a_global, a), _for_each_row(b_global, b)
        return (
            aligned(a),
            aligned(b),
            *blocked,
            *wholes,
            *(each if each is None else each.contiguous() for each in others),
        )

    return None if is_ready else fit


def _check(given: Inputs, options: Options) -> None:
    validation.check_parts("b", FORMATS[options.b_format], given.b, given.sfb, given.b_global)
    if options.a_format:
        validation.check_parts("a", FORMATS[options.a_format], given.a, given.sfa, given.a_global)


class Multiplier:
    """A plan for inputs of one signature, and what it takes to run it."""

    def __init__(self, signature: Signature, options: Options) -> None:
        given = Inputs(*map(describe, signature))
        _check(given, options)
        problem = _describe_problem(given, options)
        validation.check_limits(problem.sizes)
        self.plan = _routes.plan(problem, _routes.supported_device(given.b.device, "gemm"))
        self._fit = _fitter(given, options, problem)
        n, padded_n = problem.sizes.n, problem.strides.c.line // options.out_dtype.itemsize
        self._c_shape, self._c_dtype = (*given.a.shape[:-1], padded_n), options.out_dtype
        self._columns = None if n == padded_n else slice(n)

    def __deepcopy__(self, memo: Any) -> "Multiplier":
        return self

    def run(
        self, tensors: Sequence[Any], amax: Tensor | None = None, factor: float = 1.0, c: Tensor | None = None
    ) -> Tensor:
        """Returns `c`, which must be aligned, if the kernel can write there. Otherwise a new C."""
        if self._fit:
            tensors = self._fit(tensors)
        if c is None or self._columns:
            c = tensors[1].new_empty(self._c_shape, dtype=self._c_dtype)
        self.plan.run((c, amax, *tensors), factor)
        return c[..., self._columns].clone(memory_format=torch.contiguous_format) if self._columns else c

    def run_layer(self, tensors: Sequence[Any]) -> Tensor:
        input, elements, blocked, whole, bias = tensors
        return self.run((input, elements, None, blocked, None, whole, None, bias))


def gemm(
    tensors: Sequence[Any],
    signature: Signature,
    out_dtype: torch.dtype,
    fast: bool,
    a_format: str | None,
    b_format: str,
    factor: float,
    c: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`tensors` are the `Inputs`."""
    options = Options(a_format, b_format, out_dtype, fast, Amax.FRESH, factor != 1)
    amax = tensors[1].new_empty((), dtype=torch.float32)
    return remember(Multiplier, signature, options).run(tensors, amax, factor, c), amax


def _layer_multiplier(signature: Signature, format: str, activations: str | None, fast: bool) -> Multiplier:
    input, elements, blocked, whole, bias = signature
    options = Options(None, format, describe(input).dtype, fast, Amax.UNWANTED, activations=activations)
    return Multiplier((input, elements, None, blocked, None, whole, None, bias), options)


def layer_multiplier(signature: Signature, format: str, activations: str | None, fast: bool) -> Multiplier:
    """For (input, elements, scales, global scale, bias)."""
    return remember(_layer_multiplier, signature, format, activations, fast)


def linear(tensors: Sequence[Any], signature: Signature, *options: Any) -> Tensor:
    return remember(_layer_multiplier, signature, *options).run_layer(tensors)
