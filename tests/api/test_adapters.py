"""Adapters on a layer of experts, against every expert run densely in float64."""

import pytest
import torch

from api_base import torch_compat
from gemm_amax import quantize
from gemm_amax._api.experts import Adapter, Experts, Matrix, Settings
from tests.support import quantized
from tests.support.activations import GPT_OSS, activated
from tests.support.quantized import assert_same_bits, normal

E, H, INNER = 5, 72, 36
BOUND = 2**-6  # of a few roundings to bfloat16


@pytest.fixture(params=["masked", "grouped"])
def device(request, grouping_device, monkeypatch):
    """On the CPU, torch's own loop stands for its kernel, and NaN for what that leaves unwritten."""
    multiply = torch_compat.grouped_mm

    def poisoning(a, b, ends):
        c = multiply(a, b, ends)
        c[slice(ends[-1], None) if b.dim() == 3 else ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
        return c

    if request.param == "masked":
        monkeypatch.setattr(torch_compat, "GROUPED_MM_ARCHS", ())
    elif grouping_device == "cpu":
        monkeypatch.setattr(torch_compat, "GROUPED_MM_ARCHS", ("cpu",))
        monkeypatch.setattr(torch_compat, "grouped_mm", poisoning)
    return grouping_device


def matrix(n, k, ranks, device, seed):
    """Its `b` has the experts innermost, as peft's has."""
    adapters = [
        Adapter(
            (normal(E, r, k, seed=seed + r).to(device) / 8).requires_grad_(),
            (normal(n, r, E, seed=seed + r + 1).to(device) / 4).permute(2, 0, 1).requires_grad_(),
            0.3 * r**-0.5,
        )
        for r in ranks
    ]
    weight = quantize(normal(E, n, k, seed=seed).to(device) / 8, "mxfp4")
    return Matrix(weight, normal(E, n, seed=seed + 50).to(device), adapters)


def routed(device, dtype, tokens=23):
    """Expert 2 gets no token, and some choices are of no expert."""
    weights, index = normal(tokens, E + 1, seed=5).softmax(-1).topk(2)
    x = normal(tokens, H, seed=6).bfloat16().to(device, dtype).requires_grad_()
    return x, index.masked_fill(index == 2, -1).to(device), weights.to(device).requires_grad_()


def ours(x, index, weights, gate_up, down):
    return Experts().run(x, index, weights, gate_up, down, Settings(GPT_OSS))


def oracle(x, index, weights, gate_up, down):
    def linear(values, matrix):
        merged = quantized.read(matrix.weight).dequantize().double()
        merged = merged + sum(scale * b.double() @ a.double() for a, b, scale in matrix.adapters)
        return values @ merged.mT + matrix.bias[:, None]

    chosen = index[None] == torch.arange(E, device=x.device)[:, None, None]
    outer = linear(activated(linear(x.double(), gate_up), GPT_OSS), down)
    return (outer * (weights * chosen).sum(-1, keepdim=True)).sum(0)


def results(layer, x, index, weights, *matrices):
    factors = [factor for each in matrices for adapter in each.adapters for factor in adapter[:2]]
    y = layer(x, index, weights, *matrices)
    loss = (y * normal(*y.shape, seed=9).to(y.device)).sum()
    return y.detach(), *torch.autograd.grad(loss, [x, weights, *factors])


@pytest.mark.parametrize(
    ("dtype", "up_ranks", "down_ranks"),
    [(torch.bfloat16, [8], [3]), (torch.float16, [], [1, 16]), (torch.float32, [4, 9], [])],
    ids=str,
)
def test_results_and_gradients(dtype, up_ranks, down_ranks, device):
    matrices = matrix(2 * INNER, H, up_ranks, device, 100), matrix(H, INNER, down_ranks, device, 200)
    call = (*routed(device, dtype), *matrices)
    got = results(ours, *call)
    for actual, expected in zip(got, results(oracle, *call), strict=True):
        assert (actual - expected).norm() <= BOUND * expected.norm()
    assert not any(gradient[2].any() for gradient in got[3:])
    assert_same_bits(results(ours, *call), got)
    with torch.no_grad():
        assert_same_bits(ours(*call), got[0])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_with_dynamic_sizes(where, backend):
    matrices = matrix(2 * INNER, H, [4], where, 100), matrix(H, INNER, [8], where, 200)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (23, 9):
        call = (*routed(where, torch.bfloat16, tokens), *matrices)
        for actual, expected in zip(results(compiled, *call), results(ours, *call), strict=True):
            assert (actual - expected).norm() <= (BOUND if backend == "inductor" else 0) * expected.norm()
    torch.compiler.reset()


def test_no_tokens(device):
    matrices = matrix(2 * INNER, H, [4], device, 100), matrix(H, INNER, [8], device, 200)
    assert not any(each.any() for each in results(ours, *routed(device, torch.bfloat16, 0), *matrices))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: (a, b.mT), rf"factors of shapes \({E}, r, {INNER}\) and \({E}, {H}, r\)"),
        (lambda a, b: (a.long(), b), "floating-point factors"),
        (lambda a, b: (a, b.to("meta")), "the device"),
    ],
)
def test_bad_factors(change, message):
    down = matrix(H, INNER, [4], "cpu", 200)
    down = down._replace(adapters=[Adapter(*change(*down.adapters[0][:2]), 1.0)])
    with pytest.raises(ValueError, match=f"an adapter of down: expected {message}"):
        ours(*routed("cpu", torch.bfloat16), matrix(2 * INNER, H, [], "cpu", 100), down)
