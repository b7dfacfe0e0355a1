"""The state_dict of `BlockScaledLinear`, which is a stored format."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from gemm_amax import BlockScaledTensor
from gemm_amax.nn import BlockScaledLinear, load_quantized, quantize_model
from tests.nn.test_linear import K, N, make, make_scaled, tokens
from tests.support import quantized
from tests.support.quantized import ALL_FORMATS, assert_same_bits, varied

# Never write these files again: they stand for those that users have saved.
VERSION_1 = Path(__file__).parents[1] / "data" / "saved_layers_v1.safetensors"
VERSION_2 = Path(__file__).parents[1] / "data" / "saved_layers_v2.safetensors"


def header(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def test_the_state_is_elements_and_plain_scales(device):
    state, expected = make(device=device).state_dict(), quantized.quantize(varied(N, K), "nvfp4")
    assert json.loads(bytes(state.pop("weight_format").tolist())) == {
        "version": 2,
        "format": "nvfp4",
        "shape": [N, K],
    }
    assert torch.equal(state.pop("weight_elements").cpu(), expected.data)
    assert torch.equal(state.pop("weight_block_scales").cpu(), expected.scales)
    assert state.pop("weight_tensor_scale").item() == expected.global_scale
    assert list(state) == ["bias"]


def test_version_1_still_loads():
    """Each layer holds these values, which all four formats can."""
    row = torch.tensor([6, -4, 3, -2, 1.5, -1, 0.5, 0]).repeat(5)[:39]
    values = torch.stack([row, -row / 4, 2 * row])
    model = nn.ModuleDict(
        {format: BlockScaledLinear.from_linear(nn.Linear(39, 3), format) for format in ALL_FORMATS}
    )
    model.load_state_dict(load_file(VERSION_1))
    weights = load_quantized(VERSION_1)
    for format, layer in model.items():
        assert weights[format].format == format
        assert torch.equal(weights[format].dequantize(), values)
        assert torch.equal(layer.weight.dequantize(), values)
        assert layer.bias.tolist() == [1, 2, 3]


def test_version_2_still_loads():
    """The values of version 1's file, under a global scale: one for MXFP8, and else one for each row."""
    row = torch.tensor([6, -4, 3, -2, 1.5, -1, 0.5, 0]).repeat(5)[:39]
    values = torch.stack([row, -row / 4, 2 * row])
    model = nn.ModuleDict(
        {format: BlockScaledLinear.from_linear(nn.Linear(39, 3), format) for format in ALL_FORMATS}
    )
    model.load_state_dict(load_file(VERSION_2))
    weights = load_quantized(VERSION_2)
    for format, layer in model.items():
        factors = 1.5 if format == "mxfp8" else torch.tensor([[0.75], [3], [5]])
        assert torch.equal(weights[format].dequantize(), values * factors)
        assert torch.equal(layer.weight.dequantize(), values * factors)
        assert layer.bias.tolist() == [1, 2, 3]


SCALES = [None, (), (N, 1)]


@pytest.mark.parametrize(("format", "versions"), [("nvfp4", [2, 2, 2]), ("mxfp8", [1, 2, 2])])
def test_a_weight_with_a_global_scale_is_written_as_version_2(format, versions):
    headers = [make_scaled(format, scales).half().state_dict()["weight_format"] for scales in SCALES]
    assert [json.loads(bytes(each.tolist()))["version"] for each in headers] == versions


def check_load_on_a_gpu(layer, state, saved, fits):
    """A captured graph gives the new weight's result, or the load is refused."""
    x, graph = tokens("cuda"), torch.cuda.CUDAGraph()
    expected = layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    if fits:
        layer.load_state_dict(state)
        assert torch.equal(layer.weight.dequantize(), saved.weight.dequantize())
        expected = saved(x)
    else:
        with pytest.raises(
            RuntimeError, match=r"weight_tensor_scale: .* assign=True, and capture any graph again"
        ):
            layer.load_state_dict(state)
    graph.replay()
    assert_same_bits(y, expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("own", SCALES, ids=str)
@pytest.mark.parametrize("stored", SCALES, ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_loading_a_global_scale_of_any_shape(format, stored, own, assign, device, tmp_path):
    saved, layer = make_scaled(format, stored, device), make_scaled(format, own, device, seed=3)
    save_file(saved.state_dict(), file := tmp_path / "layer.safetensors")
    assert_same_bits(load_quantized(file)[""], saved.weight)
    state, before, x = load_file(file, device if assign else "cpu"), layer.weight, tokens(device)
    layer(x)
    sizes = [
        -1 if each.global_scale is None else each.global_scale.numel() for each in (saved.weight, before)
    ]
    if device == "cuda" and not assign and sizes[0] != sizes[1]:
        return check_load_on_a_gpu(layer, state, saved, fits=sizes[0] < sizes[1])
    layer.load_state_dict(state, assign=assign)
    if not assign:
        state.get("weight_tensor_scale", torch.ones(())).zero_()
    assert_same_bits((layer.weight, layer(x)), (saved.weight, saved(x)))
    if own == stored and not assign:
        assert_same_bits(before, saved.weight)


def test_a_row_of_scales_loaded_in_inference_mode_works_outside_it():
    layer, saved, x = make("mxfp8", seed=3), make_scaled("mxfp8", (N, 1)), tokens("cpu").requires_grad_()
    with torch.inference_mode():
        layer.load_state_dict(saved.state_dict())
    assert_same_bits(*(torch.autograd.grad(each(x).sum(), x) for each in (layer, saved)))


@pytest.mark.parametrize("k", [128, 75])
@pytest.mark.parametrize("format", ALL_FORMATS)
def test_round_trip_through_safetensors(format, k, device, tmp_path):
    saved, loaded = (make(format, device, k=k, seed=seed) for seed in (0, 3))
    save_model(saved, file := tmp_path / "layer.safetensors")
    loaded.load_state_dict(load_file(file))
    assert_same_bits(loaded(tokens(device, 3, k)), saved(tokens(device, 3, k)))
    assert_same_bits(load_quantized(file)[""], saved.weight)


@pytest.mark.parametrize("assign", [True, False])
@pytest.mark.parametrize(("format", "scales"), [("nvfp4", ()), ("nvfp4", (N, 1)), ("mxfp4", (N, 1))], ids=str)
def test_loading_a_skeleton(format, scales, assign, device, tmp_path):
    saved = nn.Sequential(make_scaled(format, scales, device))
    save_file(saved.state_dict(), file := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = quantize_model(nn.Sequential(nn.Linear(K, N)), format)
    if not assign:
        with pytest.raises(RuntimeError, match=r"0\.weight_elements: .* needs assign=True"):
            model.load_state_dict(saved.state_dict())
        model.to_empty(device=device if format == "nvfp4" and scales == () else "cpu")
    model.load_state_dict(load_file(file, device), assign=assign)
    model.to(device)
    assert_same_bits(model(tokens(device)), saved(tokens(device)))


def test_a_shared_layer_survives_save_model(tmp_path):
    saved, loaded = (nn.Sequential(*[make(n=128, k=128, seed=seed)] * 2) for seed in (0, 3))
    save_model(saved, file := tmp_path / "model.safetensors")
    load_model(loaded, file)
    assert_same_bits(loaded(tokens("cpu", 2, 128)), saved(tokens("cpu", 2, 128)))


def test_nvfp4_without_a_global_scale_stores_one():
    weight = make().weight
    layer = BlockScaledLinear(
        BlockScaledTensor.from_plain(weight.data.view(torch.uint8), weight.scales, "nvfp4")
    )
    assert layer.state_dict()["weight_tensor_scale"].item() == 1


def changed(**parts):
    state = make(seed=3).state_dict() | parts
    return {key: value for key, value in state.items() if value is not None}


BAD_STATES = {
    "weight_format: expected nvfp4 .* got mxfp4": lambda: make("mxfp4").state_dict(),
    r"weight_format: expected nvfp4 of shape \(40, 112\), got .*111": lambda: make(k=111).state_dict(),
    "weight_format: expected version 1 or 2, got 3": lambda: changed(weight_format=header(version=3)),
    "weight_format: expected JSON.*'format'": lambda: changed(weight_format=header(version=2)),
    r"weight_tensor_scale: .*shape \(\) for": lambda: changed(
        weight_format=header(version=1, format="nvfp4", shape=[N, K]), weight_tensor_scale=torch.ones(N, 1)
    ),
    r"weight_tensor_scale: .*shape \(\) or \(40, 1\)": lambda: changed(
        weight_format=header(version=2, format="nvfp4", shape=[N, K]), weight_tensor_scale=torch.ones(N)
    ),
    "weight_format: expected JSON": lambda: changed(weight_format=header(version=1)[:-1]),
    "weight_block_scales: expected torch.uint8": lambda: changed(weight_block_scales=torch.ones(N, 7)),
    "weight_elements: expected .*56": lambda: changed(weight_elements=torch.ones(N, 64, dtype=torch.uint8)),
    "weight_tensor_scale: expected torch.float32": lambda: changed(weight_tensor_scale=torch.ones(()).half()),
    "weight_tensor_scale: expected a finite, positive scale, got nan": lambda: changed(
        weight_tensor_scale=torch.tensor(torch.nan)
    ),
    "weight_block_scales: expected a finite, positive scale, got -1": lambda: changed(
        weight_block_scales=torch.full((N, 7), 0xB8, dtype=torch.uint8)
    ),
    "bias: expected shape": lambda: changed(bias=torch.ones(N + 1)),
    'Missing key.*"weight_block_scales"': lambda: changed(weight_block_scales=None),
    "weight: expected a BlockScaledLinear's tensors": lambda: nn.Linear(K, N).state_dict(),
}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("message", BAD_STATES)
def test_a_bad_state_is_refused_and_changes_nothing(message, assign):
    layer = make(seed=5)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(BAD_STATES[message](), assign=assign)
    assert_same_bits((layer.weight, layer.bias), (make(seed=5).weight, make(seed=5).bias))


@pytest.mark.parametrize(
    ("version", "message"), [(1, "weight_tensor_scale: expected none"), (2, "Missing.*weight_tensor_scale")]
)
def test_the_version_says_whether_an_mx_weight_has_a_global_scale(version, message, tmp_path):
    state = make_scaled("mxfp8", (N, 1) if version == 1 else None, seed=3).state_dict()
    state["weight_format"] = header(version=version, format="mxfp8", shape=[N, K])
    layer = make("mxfp8")
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_same_bits((layer.weight, layer.bias), (make("mxfp8").weight, make("mxfp8").bias))
    save_file(state, file := tmp_path / "layer.safetensors")
    with pytest.raises(ValueError, match=r"^weight_tensor_scale: expected"):
        load_quantized(file)


def test_the_two_fp8_formats_are_told_apart():
    with pytest.raises(RuntimeError, match="got mxfp8_e5m2"):
        make("mxfp8").load_state_dict(make("mxfp8_e5m2").state_dict(), strict=False)


def test_missing_and_unexpected_keys_are_reported():
    layer = make("mxfp4")
    missing, unexpected = layer.load_state_dict({"bias": torch.ones(N), "other": torch.ones(1)}, strict=False)
    assert (missing, unexpected) == (["weight_format", "weight_elements", "weight_block_scales"], ["other"])
    assert layer.bias.tolist() == [1] * N
