"""Calibrated weights, against their products in float64."""

import copy

import pytest
import torch
from torch import nn

from gemm_amax.nn import quantize_model
from gemm_amax_kernels.config.formats import FORMATS
from tests.support.models import assert_same_state


def linear(k, n=48, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(k, n, dtype=dtype))


def inputs(k, count, seed, dtype=torch.bfloat16):
    """Like activations: correlated, and with channels of different sizes."""
    fixed = torch.Generator().manual_seed(7)
    mixing = torch.randn(k, k, generator=fixed) / torch.arange(1, k + 1)[:, None] ** 0.8
    mixing *= torch.randn(k, generator=fixed).exp2()
    return (torch.randn(count, k, generator=torch.Generator().manual_seed(seed)) @ mixing).to(dtype)


def loss(model, dense, x):
    error = model[0].weight.dequantize().cpu().double() - dense[0].weight.double()
    return (x.double() @ error.T).square().sum().item()


def both(dense, format, batches):
    searched = quantize_model(copy.deepcopy(dense), format, rounding="mse")
    return quantize_model(copy.deepcopy(dense), format, calibration=batches), searched


@pytest.mark.parametrize("k", [128, 150])
@pytest.mark.parametrize("format", FORMATS)
def test_other_inputs_of_the_same_kind_lose_under_half_as_much(format, k, device):
    dense, unseen = linear(k), inputs(k, 512, 2)
    model, searched = both(dense, format, inputs(k, 2048, 1).to(device).split(512))
    assert model[0].weight.device.type == "cpu"
    assert loss(model, dense, unseen) < 0.5 * loss(searched, dense, unseen)


def test_each_element_is_the_nearest_once_later_columns_have_made_up_for_earlier_ones():
    """GPTQ as its paper states it, with a new inverse for each column, under our scales and damping."""
    dense, x = linear(96, 8, torch.float32), inputs(96, 480, 1, torch.float32)
    weight = quantize_model(copy.deepcopy(dense), "mxfp4", calibration=[x])[0].weight
    gram, left = x.double().T @ x.double(), dense[0].weight.detach().double()
    gram += torch.diag(0.15 * (gram.diag() + gram.diag().sort().values[48]) / 2)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    order = gram.diag().argsort(descending=True)
    for done, column in enumerate(order):
        choices = torch.cat([grid, -grid]) * weight.scales.double()[:, column // 32, None]
        nearest = choices.gather(1, (choices - left[:, column, None]).abs().argmin(1, keepdim=True))
        inverse = gram[order[done:]][:, order[done:]].inverse()
        left[:, order[done:]] -= (left[:, column, None] - nearest) * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(weight.dequantize().double(), left, rtol=0, atol=1e-9)


def test_one_huge_input_does_not_drown_the_others():
    dense, x, unseen = linear(128), inputs(128, 2048, 1), inputs(128, 512, 2)
    x[0, 5] = 3e4
    model, searched = both(dense, "nvfp4", [x])
    assert loss(model, dense, unseen) < 0.5 * loss(searched, dense, unseen)


@pytest.mark.parametrize("count", [64, 128, 256])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fewer_tokens_than_columns_do_no_harm(format, count):
    dense, unseen = linear(512), inputs(512, 512, 2)
    model, searched = both(dense, format, [inputs(512, count, 1)])
    assert loss(model, dense, unseen) < loss(searched, dense, unseen)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_zeros_among_weights_and_inputs(format):
    dense, x = linear(128), inputs(128, 256, 1)
    dense[0].weight.data[3], dense[0].weight.data[:, 32:64], x[:, 60:] = 0, 0, 0
    for batch in (x, 0 * x):
        model, searched = both(dense, format, [batch])
        values = model[0].weight.dequantize()
        assert max(values[3].abs().max(), values[:, 32:64].abs().max()) < 1e-4
        assert (values - dense[0].weight).norm() < 0.2 * dense[0].weight.norm()
        assert loss(model, dense, batch) <= loss(searched, dense, batch)


def test_too_few_tokens_give_the_bits_of_mse_and_a_warning():
    with pytest.warns(UserWarning, match="fewer than 64 tokens to 1 layer.*such as 0"):
        assert_same_state(*both(linear(64), "nvfp4", [inputs(64, 63, 1)]))


def test_the_callers_modes_change_nothing():
    dense, x = (
        nn.Sequential(nn.Dropout(), *linear(64, dtype=torch.float32)),
        inputs(64, 256, 1, torch.float32),
    )
    expected = quantize_model(copy.deepcopy(dense).eval(), "nvfp4", calibration=[x])
    with torch.inference_mode(), torch.autocast("cpu"):
        quantize_model(dense, "nvfp4", calibration=iter([x]))
    assert_same_state(dense, expected)
    assert all(module.training for module in dense.modules())
    assert dense(x.requires_grad_()).requires_grad


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "at least one batch"),
        ("text.txt", "an iterable of token tensors.*got str"),
        ({"input": torch.ones(64, 64)}, "got dict"),
        (["some text"], "a str with no tensor as batch 0"),
        ([torch.ones(0, 64)], r"shape \(0, 64\)"),
        ([torch.full((64, 64), torch.inf, dtype=torch.bfloat16)], "gives 0 inputs that are not finite"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(calibration, message):
    model = linear(64)
    with pytest.raises(ValueError, match=f"calibration: .*{message}"):
        quantize_model(model, "nvfp4", calibration=calibration)
    assert_same_state(model, linear(64))
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_skeleton_is_refused():
    with pytest.raises(ValueError, match="needs whole weights"):
        quantize_model(linear(64).to("meta"), "nvfp4", calibration=[inputs(64, 64, 1)])
