"""`BlockScaledLinear` against the float64 oracle, and through all that happens to a module."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from torch import nn

from gemm_amax import BlockScaledTensor, quantize
from gemm_amax.nn import BlockScaledLinear
from tests.support import oracle, quantized
from tests.support.quantized import ALL_FORMATS, FLOATS, assert_same_bits, label, normal, varied

N, K = 40, 112
EXACT_BOUND = 5e-5


def make(format="nvfp4", device="cpu", n=N, k=K, seed=0, **options):
    weight = quantize(varied(n, k, seed=seed).to(device), format)
    return BlockScaledLinear(weight, normal(n, seed=seed + 2).to(device), **options)


def make_scaled(format, scales, device="cpu", seed=0, **options):
    """A layer whose global scale has the shape `scales`, or is missing."""
    layer = make(format, device, seed=seed)
    whole = None if scales is None else normal(*scales, seed=seed + 3).exp2()
    weight = BlockScaledTensor.from_plain(layer.weight_elements, layer.weight_block_scales, format, whole)
    return BlockScaledLinear(weight, layer.bias, **options)


def tokens(device, *shape, dtype=torch.bfloat16, seed=7):
    return normal(*(shape or (5, K)), seed=seed).to(device, dtype)


def assert_rounds(actual, reference, dtype):
    """`actual` is the rounding of something within the bound of `gemm`."""
    assert (actual.dtype, actual.shape) == (dtype, reference.shape)
    slack = EXACT_BOUND * reference.abs().max()
    low, high = (oracle.round_to(reference + sign * slack, dtype) for sign in (-1, 1))
    assert ((low <= actual.double()) & (actual.double() <= high)).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize(
    ("format", "activations"),
    [
        *((format, activations) for format in ALL_FORMATS for activations in (None, format)),
        ("mxfp4", "mxfp8"),
        ("mxfp4", "mxfp8_e5m2"),
    ],
)
def test_output(format, activations, dtype, device):
    linear = nn.Linear(K, N, device=device, dtype=dtype)
    layer = BlockScaledLinear.from_linear(linear, format, activations=activations)
    x = tokens(device, 2, 3, K, dtype=dtype)
    rounded = x.bfloat16() if dtype == torch.float32 else x
    a = quantized.quantize_rows(x, activations) if activations else rounded.cpu()
    weight, bias = quantized.quantize(linear.weight.detach(), format), linear.bias.detach().cpu()
    reference = quantized.product(a, weight, bias).to(device)
    assert_rounds(layer(x).detach(), reference, dtype)
    with torch.inference_mode():
        assert_rounds(layer(x), reference, dtype)


@pytest.mark.parametrize("shape", [(75,), (0, 75), (130, 75)], ids=label)
def test_odd_sizes(shape, device):
    layer, x = make("mxfp4", device, n=13, k=75), tokens(device, *shape)
    assert layer(x).shape == (*shape[:-1], 13)
    if x.numel():
        assert_rounds(layer(x), quantized.product(x, layer.weight, layer.bias), torch.bfloat16)


@pytest.mark.parametrize("m", [6, 300])
@pytest.mark.parametrize("padding", [torch.nan, 1e6])
def test_a_padding_row_does_not_change_the_real_ones(padding, m, device):
    layer, x = make(device=device, activations="nvfp4"), tokens(device, 2, m // 2, K)
    expected = layer(x)
    x[:, -1] = padding
    assert_same_bits(layer(x)[:, :-1], expected[:, :-1])


@pytest.mark.every_route
@pytest.mark.parametrize(
    ("activations", "precision"), [(None, "exact"), ("mxfp8", "exact"), ("mxfp8", "fast")]
)
def test_row_counts_that_share_a_plan(activations, precision, device):
    x, weight = quantized.exact_operands(416, 264, 384, (torch.bfloat16, "mxfp4"), device)
    layer = BlockScaledLinear(weight.tensor(), activations=activations, precision=precision)
    expected = quantized.product(x, weight)  # MXFP8 holds these inputs
    for m in (8, 3, 1, 65, 79, 129, 159, 385, 416, 400):
        y = layer(x[:m])
        if precision == "exact":
            assert torch.equal(y.double(), expected[:m].bfloat16().double())
        else:
            assert (y - expected[:m]).norm() <= (quantized.FAST_BOUND + 2**-8) * expected[:m].norm()


@pytest.mark.parametrize(("format", "nbytes"), [("mxfp8", 33792), ("mxfp4", 17408), ("nvfp4", 18436)])
def test_it_holds_only_the_quantized_weight(format, nbytes):
    layer = BlockScaledLinear.from_linear(nn.Linear(256, 128, bias=False), format)
    layer(tokens("cpu", 2, 256))
    (weight,) = layer.parameters()
    parts = [part for part in vars(weight).values() if isinstance(part, torch.Tensor)]
    assert sum(part.untyped_storage().nbytes() for part in parts) == weight.nbytes == nbytes
    assert not list(layer.buffers())
    assert not any(isinstance(value, torch.Tensor | BlockScaledTensor) for value in vars(layer).values())


CASTS = {
    "half": nn.Module.half,
    "float": nn.Module.float,
    "to": lambda model: model.to("cpu", torch.bfloat16),
    "type": lambda model: model.type(torch.float16),
}


@pytest.mark.parametrize("cast", CASTS)
def test_casts_change_only_the_bias(cast, device):
    model = nn.Sequential(make(device=device), nn.Linear(N, N, device=device))
    CASTS[cast](model).to(device)
    assert_same_bits(model[0].weight, make(device=device).weight)
    assert model[0].bias.dtype == model[1].bias.dtype
    assert model(tokens(device, dtype=model[1].bias.dtype)).isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_the_weights_dtype_is_what_a_dense_layers_would_be(dtype, device):
    dense = nn.Linear(K, N, bias=False, dtype=dtype)
    layer = BlockScaledLinear.from_linear(dense, "nvfp4")
    for change in (lambda model: model.to(device), *CASTS.values(), nn.Module.share_memory, copy.deepcopy):
        assert layer.weight.dtype == dense.weight.dtype
        layer, dense = change(layer), change(dense)
    layer.load_state_dict(make().state_dict(), strict=False)
    assert layer.weight.dtype == torch.float16
    assert layer.double().weight.dtype == torch.float16  # the layer takes no float64


@pytest.mark.parametrize("m", [5, 300])
@pytest.mark.parametrize("scales", [(), (N, 1)], ids=str)
@pytest.mark.parametrize("quantizes_input", [False, True])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_weight_with_global_scales(format, quantizes_input, scales, m, device):
    layer = make_scaled(format, scales, activations=format if quantizes_input else None).half().to(device)
    assert_same_bits(layer.weight.global_scale, normal(*scales, seed=3).exp2())
    x, weight = tokens(device, m, K, dtype=torch.float32).requires_grad_(), quantized.read(layer.weight)
    a = quantize(x, format, per_row=True) if quantizes_input else x.detach().bfloat16()
    y, grad = layer(x), tokens(device, m, N, dtype=torch.float32, seed=1)
    assert_rounds(y.detach(), quantized.product(a, weight, layer.bias), torch.float32)
    y.backward(grad)
    expected = grad.double() @ weight.dequantize()
    assert (x.grad - expected).norm() <= 1e-6 * expected.norm()
    for duplicate in (copy.deepcopy, pickled):
        assert_same_bits(duplicate(layer)(x), y)


@pytest.mark.parametrize(("format", "activations"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")])
def test_a_compiled_layer_with_a_row_of_global_scales(format, activations, device):
    layer = make_scaled(format, (N, 1), device, activations=activations)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for m in (5, 9):
        x = tokens(device, m, K).requires_grad_()
        outputs = compiled(x), layer(x)
        assert_same_bits(*((y, *torch.autograd.grad(y.square().sum(), x)) for y in outputs))
        layer.load_state_dict(make(format, seed=3).state_dict())
    torch.compiler.reset()


def test_the_plan_that_a_layer_keeps_never_outlives_a_change(device):
    layer, x = make(device=device), tokens(device)
    changes = [
        lambda: setattr(layer, "activations", "nvfp4"),
        lambda: setattr(layer.bias, "data", layer.bias.half()),
        lambda: setattr(layer.bias, "data", torch.stack([layer.bias] * 2, 1)[:, 0]),
        lambda: layer.load_state_dict(make(device=device, seed=3).state_dict(), assign=True),
        lambda: setattr(layer, "bias", None),
        lambda: setattr(layer, "bias", nn.Parameter(normal(N).to(device), requires_grad=False)),
    ]
    for change in changes:
        for _ in range(3):  # a call that repeats is known in a quicker way
            layer(x)
        change()
        fresh = BlockScaledLinear(layer.weight, layer.bias, activations=layer.activations)
        assert_same_bits(layer(x), fresh(x))
    layer.weight._blocked_scales = layer.weight._blocked_scales[:-1]
    with pytest.raises(ValueError, match="bytes of scales"):
        layer(x)


def test_a_layer_that_knows_its_call_still_sees_what_differs(device):
    layer, x = make(device=device), tokens(device)
    shifted, freed = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x), x.clone()
    freed.untyped_storage().resize_(0)
    expected = layer(x)
    for same_values in (shifted, x.T.contiguous().T, torch._neg_view(-x)):
        for _ in range(3):
            assert_same_bits(layer(x), expected)
        assert_same_bits(layer(same_values), expected)
    for _ in range(3):
        layer(x)
    with pytest.raises(ValueError, match="no storage"):
        layer(freed)


def pickled(layer):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_are_equal_and_independent(duplicate, device):
    layer, x = make(activations="nvfp4").to(device), tokens(device)
    twin, expected = duplicate(layer), layer(x)
    layer.load_state_dict(make(seed=3).state_dict())
    assert_same_bits(twin(x), expected)
    assert not torch.equal(layer(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_autocast(dtype, device):
    layer, x = make(device=device), tokens(device, dtype=torch.float32).requires_grad_()
    with torch.autocast(device, dtype):
        y = layer(x)
    assert_same_bits(y, layer(x.to(dtype)))
    y.sum().backward()
    assert x.grad.dtype == torch.float32


@pytest.mark.parametrize("shape", [(K,), (2, 3, K)], ids=label)
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_gradients_are_those_of_the_dequantized_layer(activations, shape, device):
    layer = make(device=device, activations=activations)
    layer.bias.requires_grad_()
    x = tokens(device, *shape, dtype=torch.float32).requires_grad_()
    grad = tokens(device, *shape[:-1], N, dtype=torch.float32, seed=1)
    layer(x).mul_(2).backward(grad)
    expected = 2 * grad.double() @ quantized.read(layer.weight).dequantize()
    assert (x.grad - expected).norm() <= 1e-6 * expected.norm()
    torch.testing.assert_close(layer.bias.grad, 2 * grad.reshape(-1, N).sum(0))


@pytest.mark.parametrize(
    ("backend", "format", "activations"), [("inductor", "nvfp4", None), ("aot_eager", "mxfp8", "mxfp8")]
)
def test_compiled_equals_eager(backend, format, activations, device):
    layer = make(format, device, activations=activations)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for m in (5, 9):
        assert_same_bits(compiled(tokens(device, m, K)), layer(tokens(device, m, K)))
    torch.compiler.reset()


def test_compiled_gradients_equal_eager(device):
    layer, x = make(device=device), tokens(device).requires_grad_()
    layer.bias.requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    actual, expected = (torch.autograd.grad(f(x).square().sum(), (x, layer.bias)) for f in (compiled, layer))
    assert_same_bits(actual, expected)
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "nvfp4"])
@pytest.mark.parametrize("scales", [(), (N, 1)], ids=str)
def test_a_cuda_graph_sees_new_inputs_and_newly_loaded_weights(activations, scales):
    layer, other = (make_scaled("nvfp4", scales, "cuda", seed, activations=activations) for seed in (0, 3))
    x, graph = tokens("cuda"), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    x.copy_(tokens("cuda", seed=8))
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(y, other(x))


def test_a_layer_quantized_in_inference_mode_works_outside_it():
    linear, x = nn.Linear(K, N), tokens("cpu").requires_grad_()
    with torch.inference_mode():
        layer = BlockScaledLinear.from_linear(linear, "nvfp4")
    layer.load_state_dict(make().state_dict())
    assert_same_bits(torch.autograd.grad(layer(x).sum(), x), torch.autograd.grad(make()(x).sum(), x))


def test_a_skeleton_gives_shapes():
    layer = BlockScaledLinear.from_linear(nn.Linear(K, N, device="meta"), "nvfp4")
    assert layer(torch.empty(3, K, device="meta")).shape == (3, N)


WEIGHT = quantize(normal(N, K), "mxfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BlockScaledLinear(normal(N, K)), "weight: expected a BlockScaledTensor"),
        (lambda: BlockScaledLinear(quantize(normal(2, N, K), "mxfp4")), "weight: expected 2 dimensions"),
        (lambda: BlockScaledLinear(WEIGHT, normal(K)), r"bias: expected shape \(40,\)"),
        (lambda: BlockScaledLinear(WEIGHT, normal(N).to("meta")), "bias: expected the weight's device"),
        (lambda: BlockScaledLinear(WEIGHT, activations="nvfp4"), "activations, for mxfp4 weights"),
        (lambda: BlockScaledLinear(replace(WEIGHT, global_scale=normal(N))), r"global_scale: .*\(40, 1\)"),
        (lambda: BlockScaledLinear(WEIGHT, precision="rough"), "precision"),
        (lambda: BlockScaledLinear.from_linear(nn.ReLU(), "mxfp4"), "linear: expected an nn.Linear"),
        (lambda: BlockScaledLinear(WEIGHT)(normal(2, N)), r"input: expected shape \(..., 112\)"),
        (lambda: BlockScaledLinear(WEIGHT)(normal(2, K).double()), "input: expected dtype"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
