"""The backward pass of `BlockScaledExperts`, against every expert run densely in float64."""

import pytest
import torch

from benchmarks.contenders import mixtures
from benchmarks.shapes import MIXTURES
from gemm_amax import Gated, quantize
from gemm_amax._api.experts import Experts, Matrix, Settings
from gemm_amax.nn import BlockScaledExperts
from tests.support import trained_experts
from tests.support.activations import ACTIVATIONS, GPT_OSS
from tests.support.memory import peak_bytes
from tests.support.quantized import assert_same_bits, label, normal
from tests.support.trained_experts import H, check, make, results, routed

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def device(grouping_device):
    return grouping_device


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_every_gate(dtype, activation, device):
    check(make(device, activation), routed(device, dtype))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_block"])
def test_formats_with_no_biases_and_unaligned_rows(format, device):
    layer = make(device, format=format, bias=False, hidden=39, inner=19)
    check(layer, routed(device, BF16, hidden=39))


@pytest.mark.parametrize(
    ("dtype", "precision"), [(F32, "exact"), (F16, "exact"), (BF16, "invariant")], ids=label
)
def test_a_gradient_changes_no_rounding_but_in_plain_bfloat16(dtype, precision, device):
    layer, call = make(device, precision=precision), routed(device, dtype)
    y, *_ = check(layer, call)
    with torch.no_grad():
        assert (layer(*call) != y).float().mean() <= (0.01 if y.is_cuda else 0)


@pytest.mark.parametrize("trained", range(4), ids=["x", "weights", "gate_up_bias", "down_bias"])
def test_one_gradient_alone(trained, device):
    layer, (x, index, weights) = make(device), routed(device, BF16)
    _, *expected = check(layer, (x, index, weights))
    leaves = [x, weights, layer.gate_up_bias, layer.down_bias]
    for place, leaf in enumerate(leaves):
        leaf.requires_grad_(place == trained)
    _, actual = results(layer, layer, x, index, weights)
    assert (actual - expected[trained]).norm() <= 2**-7 * expected[trained].norm()


def test_float16_need_not_hold_either_product_or_an_unweighted_gradient(device):
    """The gate is 2^17, each expert's result 2^22, and the gradient of its input 2^19 but for its weight."""
    gate_up = quantize(torch.tensor([[2.0**12], [2.0**-14]], device=device).repeat(1, 16, 32), "mxfp4")
    down = quantize(torch.full((1, 32, 16), 2.0**10, device=device), "mxfp4")
    layer = BlockScaledExperts(gate_up, down, activation=Gated("relu"))
    x = torch.ones(2, 32, dtype=F16, device=device).requires_grad_()
    weights = torch.full((2, 1), 2.0**-24, device=device).requires_grad_()
    y = layer(x, torch.zeros_like(weights, dtype=torch.int64), weights)
    y.backward(torch.full_like(y, 16))
    assert [each.unique().tolist() for each in (y, x.grad, weights.grad)] == [[2**-2], [2**3], [2**31]]


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_one_token_spoils_no_other(dtype, device):
    layer, (x, index, weights) = make(device), routed(device, dtype)
    clean = results(layer, layer, x, index, weights)[:3]
    with torch.no_grad():
        x[0], weights[index < 0] = torch.nan, torch.nan
    for actual, expected in zip(results(layer, layer, x, index, weights), clean, strict=False):
        assert_same_bits(actual[1:], expected[1:])


def test_a_models_own_code_gets_no_gradient_from_unused_rows(device):
    layer, (x, index, weights) = make(device), routed(device, BF16)
    gain = torch.ones(H, device=device).requires_grad_()
    settings = Settings(GPT_OSS, after_down=lambda rows, ends, dtype: (rows * gain).to(rows.dtype))
    with trained_experts.nan_in_new_tensors():
        y = Experts().run(x, index, weights, Matrix(layer.gate_up), Matrix(layer.down), settings)
        y.sum().backward()
    assert (gain.grad - y.float().sum(0)).norm() <= 2**-7 * gain.grad.norm()


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (3, 0)])
def test_nothing_to_do(tokens, k, device):
    layer = make(device)
    assert not any(each.any() for each in results(layer, layer, *routed(device, BF16, tokens, k)))


def test_a_second_derivative_raises(device):
    layer, (x, index, weights) = make(device), routed(device, BF16)
    y = layer(x, index, weights)
    for slope in torch.autograd.grad(y.sum(), (x, weights, layer.gate_up_bias), create_graph=True):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            (y.sum() + slope.sum()).backward(retain_graph=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_with_dynamic_sizes(backend):
    layer = make("cpu")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (23, 9):
        with torch.compiler.set_stance("default" if tokens == 23 else "fail_on_recompile"):
            check(layer, routed("cpu", BF16, tokens), compiled)
    torch.compiler.reset()


def test_bfloat16_keeps_only_the_values_before_the_activation():
    layer, (x, index, weights), saved = make("cpu", bias=False), routed("cpu", BF16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(x, index, weights)
    rows = [(each.shape, each.dtype) for each in saved if each.shape[:1] == (index.numel(),)]
    assert rows == [((index.numel(), 2 * layer.intermediate_size), BF16)]


@pytest.mark.parametrize("model", MIXTURES, ids=lambda model: model.name)
def test_a_step_needs_less_memory_than_an_unfused_one_in_bfloat16(model):
    with torch.device("meta"):
        matrices = [torch.empty(model.experts, *shape, dtype=BF16) for shape in model.mlp]
        x, weights = (torch.empty(2048, n, dtype=BF16, requires_grad=True) for n in (model.hidden, model.top))
        index, grad = torch.empty(weights.shape, dtype=torch.int64), torch.empty_like(x)

    def peak(layer):
        return peak_bytes(lambda: torch.autograd.grad(layer(x, index, weights), (x, weights), grad))

    ours = peak(BlockScaledExperts(*(quantize(each, "mxfp4") for each in matrices)))
    assert (
        index.numel() * model.mlp[0][0] * BF16.itemsize
        < ours
        < peak(mixtures.unfused(matrices, mixtures.SWIGLU))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_a_step_is_captured_in_a_graph(dtype):
    """So it never waits for the host."""
    layer = make("cuda", hidden=160, inner=96)
    call = routed("cuda", dtype, 300, hidden=160)
    grad = normal(300, 160).to("cuda", dtype)

    def step():
        leaves = (call[0], call[2], layer.gate_up_bias, layer.down_bias)
        return torch.autograd.grad(layer(*call), leaves, grad)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = step()
    call[1].copy_(call[1].flip(0))
    graph.replay()
    assert_same_bits(replayed, step())
