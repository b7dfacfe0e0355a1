"""`BlockScaledExperts`, against every expert run densely in float64."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemm_amax import Gated, interleave, quantize, stack
from gemm_amax._api import quantizers
from gemm_amax.nn import BlockScaledExperts, load_quantized
from tests.nn.test_linear import pickled
from tests.support import quantized
from tests.support.activations import GPT_OSS, activated
from tests.support.quantized import ALL_FORMATS, assert_same_bits, label, normal

# Never write this file again: it stands for those that users have saved.
SAVED = Path(__file__).parents[1] / "data" / "saved_experts_v1_v2.safetensors"
E, H, INNER = 5, 72, 40
# The oracle rounds where the layer does, but a float32 that is off by one bit can round the other way.
BOUND = 1e-3


@pytest.fixture
def device(grouping_device):
    return grouping_device


def make(
    format="nvfp4",
    device="cpu",
    seed=0,
    activation=GPT_OSS,
    bias=True,
    experts=E,
    hidden=H,
    inner=INNER,
    **options,
):
    def weight(n, k, seed):
        return stack([quantize(normal(n, k, seed=seed + e).to(device) / 4, format) for e in range(experts)])

    up, down = weight(inner, hidden, seed + 100), weight(hidden, inner, seed + 200)
    gate_up = interleave(weight(inner, hidden, seed), up) if isinstance(activation, Gated) else up
    if bias:
        options["gate_up_bias"] = normal(*gate_up.shape[:2], seed=seed + 1).to(device)
        options["down_bias"] = normal(experts, hidden, seed=seed + 2).to(device)
    return BlockScaledExperts(gate_up, down, activation=activation, **options)


def with_trained_biases(layer):
    for bias in (layer.gate_up_bias, layer.down_bias):
        if bias is not None:
            bias.requires_grad_()
    return layer


def routed(device, tokens=23, k=2, seed=0, dtype=torch.float32, experts=E, hidden=H):
    weights, index = normal(tokens, experts, seed=seed + 5).softmax(-1).topk(k)
    x = normal(tokens, hidden, seed=seed + 6).bfloat16().to(dtype)
    return x.to(device), index.to(device), weights.to(device)


def reference(layer, x, index, weights, dtype=torch.bfloat16):
    def linear(values, weight, bias):
        if layer.activations:
            rounded = quantized.quantize_rows(values.float(), layer.activations).dequantize().to(x.device)
        else:
            rounded = values.to(dtype).double()
        values = values + (rounded - values).detach()
        return values @ quantized.read(weight).dequantize().double().mT + (
            0 if bias is None else bias[:, None]
        )

    inner = activated(linear(x.double(), layer.gate_up, layer.gate_up_bias), layer.activation)
    chosen = index[None] == torch.arange(layer.num_experts, device=x.device)[:, None, None]
    return (linear(inner, layer.down, layer.down_bias) * (weights * chosen).sum(-1, keepdim=True)).sum(0)


def assert_close(actual, expected, bound=BOUND):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize(
    ("format", "activations"),
    [*((format, None) for format in ALL_FORMATS), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("mxfp8", "mxfp8")],
)
def test_formats(format, activations, device):
    layer, call = make(format, device, activations=activations), routed(device, tokens=7)
    assert_close(layer(*call), reference(layer, *call))


@pytest.mark.parametrize("activation", [Gated(), Gated("gelu_tanh"), "relu2", None], ids=str)
@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (1, E), (150, 3)])
def test_activations_and_sizes(tokens, k, activation, device):
    layer, call = make("mxfp4", device, activation=activation, bias=False), routed(device, tokens, k)
    assert_close(layer(*call), reference(layer, *call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_the_output_has_the_inputs_dtype_or_autocasts(dtype, device):
    layer, (x, index, weights) = make(device=device), routed(device, dtype=dtype)
    y = layer(x, index.int(), weights)
    assert y.dtype == dtype
    assert_close(y, reference(layer, x, index, weights, dtype), BOUND + torch.finfo(dtype).eps / 2)
    with torch.autocast(device, dtype):
        assert_same_bits(layer(x.float(), index, weights), y)


def test_absent_experts_add_nothing_so_ranks_add_up(device):
    layer, (x, index, weights) = make(device=device), routed(device)
    total = 0
    for own in (slice(0, 2), slice(2, E)):
        biases = {"gate_up_bias": layer.gate_up_bias[own], "down_bias": layer.down_bias[own]}
        rank = BlockScaledExperts(layer.gate_up[own], layer.down[own], activation=GPT_OSS, **biases)
        is_own = (index >= own.start) & (index < own.stop)
        total += rank(x, index - own.start, weights.masked_fill(~is_own, torch.nan))
    assert_close(total, reference(layer, x, index, weights))
    assert not layer(x, index + 2**40, weights).any()


def test_an_expert_that_is_chosen_twice_counts_twice(device):
    layer, (x, index, weights) = make(device=device), routed(device)
    assert_close(layer(x, index * 0, weights), reference(layer, x, index * 0, weights))


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_one_token_spoils_no_other(activations, device):
    layer, (x, *routing) = make(device=device, activations=activations), routed(device)
    clean = layer(x, *routing)
    x[0], x[1] = torch.nan, 1e6
    assert_same_bits(layer(x, *routing)[2:], clean[2:])


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (3, 0)])
def test_nothing_to_do(tokens, k, device):
    x, index, weights = routed(device, tokens, k)
    y = make(device=device)(x.requires_grad_(), index, weights)
    y.sum().backward()
    assert (y.shape, y.count_nonzero(), x.grad.count_nonzero()) == ((tokens, H), 0, 0)


def check_the_chain(device, format, dtype, tokens, **sizes):
    """A strided input is copied for it."""
    layer = make(format, device, **sizes)
    for count in (tokens, tokens, tokens + 1):
        x, *routing = routed(device, count, 2, count, dtype, layer.num_experts, layer.hidden_size)
        routing[0][0, 0] = -1
        y = layer(x, *routing)
        assert layer._call._latest[1]
        assert_close(y, reference(layer, x, *routing, dtype), BOUND + torch.finfo(dtype).eps / 2)
    assert_same_bits(layer(torch.stack([x, x], -1)[..., 0], *routing), y)
    assert not layer._call._latest[1]
    return layer, (x, *routing), y


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 37, 1500])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_a_warm_call_keeps_its_plans(format, dtype, tokens):
    layer, call, y = check_the_chain("cuda", format, dtype, tokens, hidden=160, inner=96, bias=tokens != 37)
    layer(*call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layer(*call)
    graph.replay()
    for same in (replayed, copy.deepcopy(layer)(*call), pickled(layer)(*call)):
        assert_same_bits(same, y)


@pytest.mark.gpu
def test_kept_plans_follow_every_change():
    sizes = {"hidden": 160, "inner": 96}
    layer, other = (make("nvfp4", "cuda", seed, **sizes) for seed in (0, 50))
    call = routed("cuda", dtype=torch.bfloat16, hidden=160)
    changes = [
        lambda: layer.load_state_dict(other.state_dict(), assign=True),
        lambda: setattr(layer, "activation", Gated("gelu")),
        lambda: setattr(layer, "down_bias", None),
        lambda: setattr(layer, "activations", "nvfp4"),
        lambda: setattr(layer, "activations", None),
    ]
    for change in changes:
        layer(*call)
        change()
        assert_close(layer(*call), reference(layer, *call), BOUND + 2**-8)
    with torch.autocast("cuda", torch.float16):
        assert layer(*call).dtype == torch.float16
    assert with_trained_biases(layer)(*call).requires_grad
    with torch.no_grad(), pytest.raises(ValueError, match="top_k_weights"):
        layer(*call[:2], call[2][:1])


def gradients(function, layer, x, index, weights):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = function(x, index, weights)
    loss = (y * normal(*y.shape, seed=9).to(y.device)).sum()
    return y.detach(), *torch.autograd.grad(
        loss, [x, weights, *(each for each in layer.parameters() if each.requires_grad)]
    )


@pytest.mark.parametrize(("format", "activations"), [("nvfp4", None), ("mxfp4", "mxfp8")])
def test_gradients(format, activations, device):
    layer, call = with_trained_biases(make(format, device, activations=activations)), routed(device)
    call[1][3], call[1][4, 0] = E, -1
    ours = gradients(layer, layer, *call)
    for pair in zip(ours, gradients(lambda *call: reference(layer, *call), layer, *call), strict=True):
        assert_close(*pair)
    assert_same_bits(gradients(layer, layer, *call), ours)
    with torch.no_grad():
        assert_same_bits(layer(*call), ours[0])


@pytest.mark.parametrize(("format", "activations"), [("mxfp4", "mxfp8"), ("mxfp4", "mxfp4")])
def test_quantizing_in_the_first_product_changes_no_bit(format, activations, device):
    layer, call = make(format, device, activations=activations, inner=64), routed(device)
    with torch.no_grad():
        fused = layer(*call)
    assert_close(fused, reference(layer, *call))
    assert_same_bits(with_trained_biases(layer)(*call).detach(), fused)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same_bits(
            torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(*call), fused
        )


def test_the_gradient_dequantizes_one_expert_at_a_time_and_on_a_gpu_none(device, monkeypatch):
    ranks, dequantize = set(), quantizers.dequantize
    monkeypatch.setattr(quantizers, "dequantize", lambda *a: ranks.add(a[0][0][0].dim()) or dequantize(*a))
    layer = make("mxfp4", device, bias=False, experts=64)
    gradients(layer, layer, *routed(device, 50, experts=64))
    assert ranks == ({2} if device == "cpu" else set())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_with_dynamic_sizes(backend, device):
    layer = with_trained_biases(make("mxfp4", device))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (23, 9):
        call = routed(device, tokens)
        for pair in zip(gradients(compiled, layer, *call), gradients(layer, layer, *call), strict=True):
            assert_close(*pair, bound=0 if backend == "aot_eager" else BOUND)
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_a_graph_follows_the_routing(activations):
    layer, call = make("mxfp4", "cuda", activations=activations), routed("cuda")
    layer(*call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*call)
    for seed in (1, 2):
        for own, new in zip(call, routed("cuda", seed=seed), strict=True):
            own.copy_(new)
        graph.replay()
        assert_same_bits(y, layer(*call))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_product_that_starts_early_has_the_ends_of_its_own_call(tokens):
    """In one graph the calls follow closely, and all have their ends at one address."""
    sizes = {"experts": 32, "hidden": 256}
    layer = make("mxfp4", "cuda", inner=128, **sizes)
    calls = [routed("cuda", tokens, 4, seed, torch.bfloat16, **sizes) for seed in range(40)]
    alone = []
    for call in calls:
        alone.append(layer(*call))
        torch.cuda.synchronize()
    assert_close(alone[0], reference(layer, *calls[0]), 2**-7)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        together = [layer(*call) for call in calls]
    for _ in range(20):
        graph.replay()
        assert_same_bits(torch.stack(together), torch.stack(alone))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_round_trip_through_safetensors(format, assign, tmp_path):
    saved, loaded, call = make(format), make(format, "meta" if assign else "cpu", seed=9), routed("cpu")
    save_file(saved.state_dict(), file := tmp_path / "experts.safetensors")
    loaded.load_state_dict(load_file(file), assign=assign)
    for layer in (loaded, copy.deepcopy(saved), pickled(saved)):
        assert_same_bits(layer(*call), saved(*call))
    weights = load_quantized(file)
    assert_same_bits((weights["gate_up"], weights["down"]), (saved.gate_up, saved.down))


def saved_values():
    """Values that every format holds, as (gate_up, down)."""
    row = torch.tensor([6, -4, 3, -2, 1.5, -1, 0.5, 0]).repeat(5)[:39]
    gate_up = torch.stack([row, -row / 4, 2 * row, row]) * torch.tensor([1, 2.0]).view(2, 1, 1)
    return gate_up, torch.tensor([6, -1.5]).expand(2, 39, 2) * torch.tensor([1, 0.25]).view(2, 1, 1)


def test_saved_experts_still_load():
    """MXFP4 is in version 1. NVFP4 is in version 2, with a scale a row in gate_up and an expert in down."""
    state, model = load_file(SAVED), torch.nn.ModuleDict()
    for format, version in (("mxfp4", 1), ("nvfp4", 2)):
        blank = (quantize(torch.zeros_like(values), format) for values in saved_values())
        model[format] = BlockScaledExperts(
            *blank, gate_up_bias=torch.zeros(2, 4), down_bias=torch.zeros(2, 39)
        )
        header = json.loads(bytes(state[f"{format}.down_format"].tolist()))
        assert header == {"version": version, "format": format, "shape": [2, 39, 2]}
    model.load_state_dict(state)
    for layer in model.values():
        assert_same_bits((layer.gate_up.dequantize(), layer.down.dequantize()), saved_values())
        assert (layer.gate_up_bias.unique().tolist(), layer.down_bias.unique().tolist()) == ([1], [2])
    assert [state[f"nvfp4.{stem}_tensor_scale"].shape for stem in ("gate_up", "down")] == [
        (2, 4, 1),
        (2, 1, 1),
    ]


@pytest.mark.parametrize(
    ("key", "message"), [("down_elements", "down_elements: expected"), ("down_bias", "down_bias: expected")]
)
def test_a_bad_state_changes_neither_weight(key, message):
    layer, state = make(), make(seed=9).state_dict()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | {key: state[key][1:]})
    assert_same_bits(tuple(layer.state_dict().values()), tuple(make().state_dict().values()))


def test_a_dtype_changes_no_value():
    layer = make().half()
    assert (layer.down.dtype, layer.down_bias.dtype) == (torch.float16, torch.float16)
    assert_same_bits((layer.gate_up, layer.down), (make().gate_up, make().down))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate_up": torch.ones(E, 2 * INNER, H)}, "gate_up: expected a BlockScaledTensor"),
        ({"down": quantize(torch.ones(H, INNER), "nvfp4")}, "down: expected 3 dimensions"),
        (
            {"down": quantize(torch.ones(E, INNER, H), "nvfp4")},
            rf"down: expected shape \({E}, {H}, {INNER}\)",
        ),
        ({"activation": "relu"}, rf"down: expected shape \({E}, {H}, {2 * INNER}\)"),
        ({"activation": "swish"}, "activation: expected"),
        ({"gate_up_bias": torch.ones(2 * INNER)}, "gate_up_bias: expected shape"),
        ({"activations": "mxfp8"}, "activations, for nvfp4 weights"),
        ({"precision": "quick"}, "precision: expected"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        BlockScaledExperts(**{"gate_up": make().gate_up, "down": make().down, **change})


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[None], "hidden_states: expected shape"),
        (0, lambda x: x.double(), "hidden_states: expected dtype"),
        (1, lambda index: index.float(), "top_k_index: expected dtype"),
        (1, lambda index: index[1:], "top_k_index: expected shape"),
        (2, lambda weights: weights[:, :1], "top_k_weights: expected the shape"),
        (2, lambda weights: weights.to("meta"), "top_k_weights: expected the device"),
    ],
)
def test_bad_calls(place, change, message):
    call = list(routed("cpu"))
    call[place] = change(call[place])
    with pytest.raises(ValueError, match=message):
        make()(*call)
