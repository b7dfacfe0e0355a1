"""An argument that would spoil a whole tensor is refused by name, wherever the host can see it."""

import copy
import math

import pytest
import torch

from gemm_amax import BlockScaledTensor, gemm, grouped_gemm, quantize, stack
from tests.support.quantized import assert_same_bits, normal

NOT_FLOAT32 = [math.nan, math.inf, -math.inf, 1e39]


def calls(device):
    """Each takes the argument that its name ends with."""
    x = normal(4, 32).to(device).bfloat16()
    w, offs = quantize(normal(32, 32).to(device), "nvfp4"), torch.tensor([4], device=device).int()
    return {
        "quantize amax": lambda value: quantize(x, "nvfp4", amax=value),
        "mse amax": lambda value: quantize(x, "nvfp4", rounding="mse", amax=value),
        "gemm out_amax": lambda value: gemm(x, w, out_format="nvfp4", out_amax=value),
        "grouped out_amax": lambda value: grouped_gemm(
            x, stack([w]), offs, out_format="nvfp4", out_amax=value
        ),
        "from_plain global_scale": lambda value: BlockScaledTensor.from_plain(
            w.data, w.scales, "nvfp4", value
        ),
        "gemm alpha": lambda value: gemm(x, w, alpha=value),
        "activation alpha": lambda value: gemm(x, w, alpha=value, activation="relu"),
        "grouped alpha": lambda value: grouped_gemm(x, stack([w]), offs, alpha=value),
    }


NAMES = list(calls("cpu"))
MAGNITUDES = [name for name in NAMES if name.endswith("amax")]


def refused(name):
    return pytest.raises(ValueError, match=f"^{name.split()[-1]}: expected a finite float32")


@pytest.mark.parametrize("name", NAMES)
def test_a_number(name, device):
    call = calls(device)[name]
    for value in NOT_FLOAT32 + [-1.0, -1] * (name in MAGNITUDES):
        with refused(name):
            call(value)
    assert_same_bits(call(2), call(torch.tensor(2.0, device=device)))


@pytest.mark.parametrize("name", MAGNITUDES)
def test_a_negative_tensor_on_the_cpu(name):
    with refused(name):
        calls("cpu")[name](torch.tensor(-1.0))


def test_one_negative_amax_among_the_rows():
    with refused("amax"):
        quantize(normal(3, 32), "nvfp4", amax=torch.tensor([4.0, -4.0, 4.0]), per_row=True)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_global_scale_among_the_rows(value, device):
    scales = torch.ones(32, 1)
    scales[7] = value
    with refused("global_scale"):
        calls(device)["from_plain global_scale"](scales)


def test_a_compiled_number_that_turns_bad():
    compiled = torch.compile(calls("cpu")["quantize amax"], backend="aot_eager")
    for value in (1.0, 2.0, 3.0):
        compiled(value)
    with refused("amax"):
        compiled(-1.0)
    torch.compiler.reset()


def test_a_measured_nan_is_passed_on_and_can_be_saved(device):
    q = calls(device)["quantize amax"](torch.tensor(math.nan, device=device))
    assert copy.deepcopy(q).dequantize().isnan().all()
