"""The gradients of `gemm` and `grouped_gemm`, against autograd on the dequantized weight in float64."""

import functools

import pytest
import torch

from gemm_amax import Gated, gemm, grouped_gemm, quantize
from tests.support import quantized
from tests.support.activations import ACTIVATIONS, GPT_OSS, activated
from tests.support.quantized import ALL_FORMATS, assert_same_bits, label, normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
N, K, ENDS = 48, 72, [5, 5, 18, 20]  # of 23 rows: one expert is idle, and three rows are no one's


def weight(device, *experts, format="nvfp4"):
    return quantize(normal(*experts, N, K, seed=1).to(device) / 2, format)


def leaves(device, *rows, dtype=BF16, experts=()):
    a, bias = normal(*rows, K, seed=2).to(device, dtype), normal(*experts, N, seed=3).to(device, F32)
    return a.requires_grad_(), bias.requires_grad_()


def grouped(b, ends=ENDS, **options):
    offs = torch.tensor(ends, dtype=torch.int32, device=b.device)
    return lambda a, bias: grouped_gemm(a, b, offs, bias=bias, **options)[0]


def oracle(b, ends=None, alpha=1.0, activation=None, **others):
    values = quantized.read(b).dequantize().double()

    def product(a, bias):
        c = alpha * (a.double() @ values.mT) + bias.double()[..., None, :]
        if ends:
            groups = [c[e, start:end] for e, (start, end) in enumerate(zip([0, *ends], ends, strict=False))]
            c = torch.cat([*groups, c.new_zeros(len(a) - ends[-1], N)])
        return activated(c, activation)

    return product


def results(product, *inputs, size=1.0):
    c = product(*inputs)
    grad = (size * normal(c.numel(), seed=9)).bfloat16().view(c.shape).to(c)
    return c.detach(), *torch.autograd.grad(c, inputs, grad)


def check(product, right, a, bias, size=1.0):
    """a's gradient has three roundings: the scaled gradient's, the weight's and its own."""
    got = results(product, a, bias, size=size)
    coarsest = max(torch.finfo(each.dtype).eps for each in got[:2])
    bounds = (torch.finfo(got[0].dtype).eps + 1e-4, coarsest, 1e-4)
    for actual, expected, bound in zip(got, results(right, a, bias, size=size), bounds, strict=True):
        assert (actual.double() - expected).norm() <= bound * expected.double().norm()
    assert_same_bits(results(product, a, bias, size=size), got)
    return got


def dense(b, **options):
    return lambda a, bias: gemm(a, b, bias=bias, **options)[0]


@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(BF16, BF16), (BF16, F32), (F16, F16), (F16, BF16)], ids=label
)
def test_formats_and_dtypes(format, dtype, out_dtype, device):
    b, (a, bias) = weight(device, format=format), leaves(device, 23, dtype=dtype)
    product = dense(b, out_dtype=out_dtype)
    c, *_ = check(product, oracle(b), a, bias)
    assert_same_bits(product(a.detach(), bias.detach()), c)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=str)
def test_activations(activation, grouping_device):
    device, options = grouping_device, {"activation": activation, "alpha": -0.7, "out_dtype": F32}
    b = weight(device)
    check(dense(b, **options), oracle(b, **options), *leaves(device, 23))
    b = weight(device, 4, format="mxfp4")
    _, a_grad, bias_grad = check(
        grouped(b, **options), oracle(b, ENDS, **options), *leaves(device, 23, experts=[4])
    )
    assert not a_grad[ENDS[-1] :].any()
    assert not bias_grad[1].any()


@pytest.mark.parametrize(("rows", "batch"), [((), ()), ((2, 3, 5), ()), ((2, 3, 5), (2, 3))])
@pytest.mark.parametrize("columns", [1, N])
def test_shapes_and_a_tensor_as_alpha(rows, batch, columns, device):
    b, alpha = weight(device, *batch), normal(columns, seed=4).to(device, F32)
    check(dense(b, alpha=alpha), oracle(b, alpha=alpha), *leaves(device, *rows))


@pytest.mark.parametrize("groups", [None, ENDS])
def test_float16_takes_a_gradient_that_only_alpha_brings_into_its_range(groups, device):
    experts = [4] if groups else []
    b, options = weight(device, *experts), {"alpha": 2.0**-24, "out_dtype": F32}
    product = (grouped if groups else dense)(b, **options)
    check(
        product, oracle(b, groups, **options), *leaves(device, 23, dtype=F16, experts=experts), size=2.0**24
    )


def test_the_gradient_of_unused_rows_reaches_nothing(grouping_device):
    inputs = leaves(grouping_device, 23, experts=[4])
    c = grouped(weight(grouping_device, 4))(*inputs)
    clean, spoiled = torch.ones_like(c), torch.ones_like(c)
    spoiled[ENDS[-1] :] = torch.nan
    assert_same_bits(*(torch.autograd.grad(c, inputs, each, retain_graph=True) for each in (clean, spoiled)))


def test_no_rows(device):
    for product, experts in ((dense(weight(device)), []), (grouped(weight(device, 4), [0] * 4), [4])):
        a, bias = leaves(device, 0, experts=experts)
        product(a, bias).sum().backward()
        assert (a.grad.shape, bias.grad.shape, bias.grad.count_nonzero()) == (a.shape, bias.shape, 0)


def test_a_quantized_a_leaves_the_bias_its_gradient(device):
    a, bias = leaves(device, 23)
    gemm(quantize(a.detach(), "nvfp4"), weight(device), bias=bias)[0].sum().backward()
    assert (bias.grad == 23).all()


@pytest.mark.parametrize("activation", [None, Gated()], ids=str)
def test_out_passes_the_gradient_on(activation, device):
    b = weight(device)

    def into(a, bias):
        out = torch.zeros(2, 23, N // (2 if activation else 1), device=device)
        gemm(a, b, bias=bias, activation=activation, out=out[1])
        return out.sum(0)

    check(into, oracle(b, activation=activation), *leaves(device, 23))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("groups", [None, ENDS])
def test_compiled_with_dynamic_sizes(groups, backend, device):
    experts = [4] if groups else []
    b, options = weight(device, *experts), {"alpha": 0.5, "activation": GPT_OSS, "out_dtype": F32}
    product = (grouped if groups else dense)(b, **options)
    compiled = torch.compile(product, fullgraph=True, dynamic=True, backend=backend)
    for rows in (23, 30):
        with torch.compiler.set_stance("default" if rows == 23 else "fail_on_recompile"):
            check(compiled, oracle(b, groups, **options), *leaves(device, rows, experts=experts))
    torch.compiler.reset()


def test_torchs_transforms(device):
    b, (a, bias) = weight(device), leaves(device, 2, 5)
    product = dense(b, out_dtype=F32)
    check(torch.vmap(product, in_dims=(0, None)), oracle(b), a, bias)
    # A transform may differentiate the gradient, so it multiplies by the dequantized weight, with no kernel.
    expected = a.new_ones(2, 5, N) @ b.dequantize(BF16), torch.full_like(bias, 2 * 5)
    assert_same_bits(
        torch.func.grad(lambda *x: product(*x).sum(), (0, 1))(a.detach(), bias.detach()), expected
    )


def penalty_gradient(product, a, bias):
    (slope,) = torch.autograd.grad(product(a, bias).sum(), a, create_graph=True)
    return torch.autograd.grad(bias.sum() + slope.double().square().sum(), bias)[0]


def test_gemm_has_a_second_derivative_and_grouped_gemm_refuses_it(device):
    b, options = weight(device), {"activation": "silu", "out_dtype": F32}
    of = functools.partial(penalty_gradient, **dict(zip(("a", "bias"), leaves(device, 23), strict=True)))
    expected = of(oracle(b, **options))
    assert (of(dense(b, **options)) - expected).norm() <= 2**-7 * expected.norm()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        penalty_gradient(grouped(weight(device, 4), **options), *leaves(device, 23, experts=[4]))
