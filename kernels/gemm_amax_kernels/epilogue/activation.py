"""The functions that may follow a product, on a thread's float32 values. Each keeps a NaN, and is 0 at 0."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from gemm_amax_kernels.arch import convert, ptx
from gemm_amax_kernels.config.arguments import FUNCTIONS, Activation

_LOG2_E = math.log2(math.e)


def _at_most(a: Float32, b: Float32 | float) -> Float32:
    return ptx.compute(Float32, "min.NaN.f32 $0, $1, $2;", a, Float32(b))


def _within(a: Float32, limit: Float32) -> Float32:
    """Cut off at ±limit: the smaller magnitude, with the product of the signs."""
    return ptx.compute(Float32, "min.NaN.xorsign.abs.f32 $0, $1, $2;", a, Float32(limit))


def _sigmoid(x: Float32, slope: Float32 | float) -> Float32:
    """σ(slope · x). Both approximations are within 2 units in the last place."""
    power = ptx.compute(Float32, "ex2.approx.ftz.f32 $0, $1;", x * (slope * -_LOG2_E))
    return ptx.compute(Float32, "rcp.approx.ftz.f32 $0, $1;", 1.0 + power)


def _function(name: str, x: Float32, alpha: Float32) -> Float32:
    if name in ("relu", "relu2"):
        positive = convert.at_least(x, 0.0)
        return positive if name == "relu" else positive * positive
    if name == "gelu":
        return x * 0.5 * (1.0 + cute.math.erf(x * math.sqrt(0.5)))
    if name == "gelu_tanh":  # (1 + tanh t) / 2 is σ(2t)
        return x * _sigmoid(x * (1.0 + 0.044715 * x * x), math.sqrt(8 / math.pi))
    return x * _sigmoid(x, alpha)


@cute.jit
def function(values: list[Float32], activation: Activation) -> list[Float32]:
    for index in cutlass.range_constexpr(1, len(FUNCTIONS)):
        if activation.function == index:
            values = [_function(FUNCTIONS[index], value, activation.alpha) for value in values]
    return values


def _ups(values: list[Float32], activation: Activation) -> list[Float32]:
    """Adding an offset of zero would lose the sign of a zero."""
    negated = 0.0 - activation.up_offset
    return [_within(up, activation.limit) - negated for up in values[1::2]]


def gate(values: list[Float32], activation: Activation) -> list[Float32]:
    """A result for each pair."""
    gates, ups = [_at_most(each, activation.limit) for each in values[0::2]], _ups(values, activation)
    return [result * up for result, up in zip(function(gates, activation), ups, strict=True)]


def apply(values: list[Float32], activation: Activation) -> list[Float32]:
    """Either, with no branch. It gives half as many results: with no gate, those of the first values."""
    is_gated, limit = activation.is_gated != 0, activation.limit
    pairs = zip(values[0::2], values, strict=False)
    results = function(
        [ptx.select(is_gated, _at_most(first, limit), value) for first, value in pairs], activation
    )
    ups = _ups(values, activation)
    return [ptx.select(is_gated, result * up, result) for result, up in zip(results, ups, strict=True)]
