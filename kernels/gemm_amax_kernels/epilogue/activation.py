"""The functions that may follow a product, on a thread's float32 values. Each keeps a NaN, and is 0 at 0."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Float32

from gemm_amax_kernels.arch import convert, ptx
from gemm_amax_kernels.config.arguments import FUNCTIONS, Activation

_LOG2_E = math.log2(math.e)
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


def _at_most(a: Float32, b: Float32 | float) -> Float32:
    return ptx.compute(Float32, "min.NaN.f32 $0, $1, $2;", a, Float32(b))


def _within(a: Float32, limit: Float32) -> Float32:
    """Cut off at ±limit: the smaller magnitude, with the product of the signs."""
    return ptx.compute(Float32, "min.NaN.xorsign.abs.f32 $0, $1, $2;", a, Float32(limit))


def _sigmoid(x: Float32, slope: Float32 | float) -> Float32:
    """σ(slope · x). Both approximations are within 2 units in the last place."""
    power = ptx.compute(Float32, "ex2.approx.ftz.f32 $0, $1;", x * (slope * -_LOG2_E))
    return ptx.compute(Float32, "rcp.approx.ftz.f32 $0, $1;", 1.0 + power)


def _gelu_sigmoid(x: Float32) -> Float32:
    """(1 + tanh t) / 2 is σ(2t)."""
    return _sigmoid(x * (1.0 + _GELU_CUBIC * x * x), _GELU_SLOPE)


def _function(name: str, x: Float32, alpha: Float32) -> Float32:
    if name in ("relu", "relu2"):
        positive = convert.at_least(x, 0.0)
        return positive if name == "relu" else positive * positive
    if name == "gelu":
        return x * 0.5 * (1.0 + cute.math.erf(x * math.sqrt(0.5)))
    if name == "gelu_tanh":
        return x * _gelu_sigmoid(x)
    return x * _sigmoid(x, alpha)


@cute.jit
def function(values: list[Float32], activation: Activation) -> list[Float32]:
    for index in cutlass.range_constexpr(1, len(FUNCTIONS)):
        if activation.function == index:
            values = [_function(FUNCTIONS[index], value, activation.alpha) for value in values]
    return values


def _gates(values: list[Float32], activation: Activation) -> list[Float32]:
    return [_at_most(each, activation.limit) for each in values[0::2]]


def _ups(values: list[Float32], activation: Activation) -> list[Float32]:
    """Adding an offset of zero would lose the sign of a zero."""
    negated = 0.0 - activation.up_offset
    return [_within(up, activation.limit) - negated for up in values[1::2]]


def gate(values: list[Float32], activation: Activation) -> list[Float32]:
    """A result for each pair."""
    gates, ups = _gates(values, activation), _ups(values, activation)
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


def _slope(name: str, x: Float32, alpha: Float32) -> Float32:
    """The derivative of `_function`. That of x · σ(t) is σ + x · σ · (1 - σ) · t'."""
    if name == "relu":
        return ptx.select(x > 0.0, Float32(1), convert.at_least(x, 0.0))
    if name == "relu2":
        return 2.0 * convert.at_least(x, 0.0)
    if name == "gelu":
        density = ptx.compute(Float32, "ex2.approx.ftz.f32 $0, $1;", x * x * (-0.5 * _LOG2_E))
        return 0.5 * (1.0 + cute.math.erf(x * math.sqrt(0.5))) + x * density * math.sqrt(0.5 / math.pi)
    if name == "gelu_tanh":
        sigma, inner = _gelu_sigmoid(x), _GELU_SLOPE * (1.0 + 3 * _GELU_CUBIC * x * x)
    else:
        sigma, inner = _sigmoid(x, alpha), alpha
    return sigma + x * sigma * (1.0 - sigma) * inner


@cute.jit
def function_backward(
    values: list[Float32], grads: list[Float32], activation: Activation
) -> tuple[list[Float32], list[Float32]]:
    """The results again, and the values' gradients. One branch has both, so that they share their σ."""
    for index in cutlass.range_constexpr(1, len(FUNCTIONS)):
        if activation.function == index:
            slopes = [_slope(FUNCTIONS[index], value, activation.alpha) for value in values]
            grads = [grad * slope for grad, slope in zip(grads, slopes, strict=True)]
            values = [_function(FUNCTIONS[index], value, activation.alpha) for value in values]
    return values, grads


def gate_backward(
    values: list[Float32], grads: list[Float32], activation: Activation
) -> tuple[list[Float32], list[Float32]]:
    """The same for `gate`. As under torch's `clamp`, a value at the limit still has a gradient."""
    ups, limit, zero = _ups(values, activation), activation.limit, Float32(0)
    scaled = [grad * up for grad, up in zip(grads, ups, strict=True)]
    results, gate_grads = function_backward(_gates(values, activation), scaled, activation)
    pairs = []
    for nth, (first, second) in enumerate(zip(values[0::2], values[1::2], strict=True)):
        pairs.append(ptx.select(first > limit, zero, gate_grads[nth]))
        pairs.append(ptx.select((second > limit) | (second < -limit), zero, grads[nth] * results[nth]))
    return [result * up for result, up in zip(results, ups, strict=True)], pairs
