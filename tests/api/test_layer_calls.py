"""The layers' calls work on bare tensors, for an engine that has modules of its own."""

import pytest
import torch

from gemm_amax import Gated, quantize
from gemm_amax._api.experts import Experts, Matrix, Settings
from gemm_amax._api.linear import Linear
from tests.support.quantized import normal


def test_one_linear_call_follows_its_weights_and_rows(device):
    call, weights = Linear(), [quantize(normal(48, 64, seed=seed, device=device), "nvfp4") for seed in (0, 1)]
    for weight, rows in [(weights[0], 3)] * 3 + [(weights[1], 3), (weights[1], 40), (weights[0], 3)]:
        x = normal(rows, 64, seed=rows, device=device).bfloat16()
        expected = x.double() @ weight.dequantize().double().T
        assert (call.run(x, weight) - expected).norm() <= 2**-8 * expected.norm()
    with pytest.raises(ValueError, match=r"input: expected shape \(\.\.\., 64\)"):
        call.run(x[:, :32], weight)


def test_an_experts_call_needs_no_module(device):
    gate_up, down = (quantize(normal(4, n, k, device=device) / 8, "mxfp8") for n, k in ((64, 96), (96, 32)))
    x, index = normal(5, 96, device=device).bfloat16(), torch.arange(5, device=device)[:, None] % 4
    y = Experts().run(x, index, x.new_ones(5, 1), Matrix(gate_up), Matrix(down), Settings(Gated("relu")))
    inner = (gate_up.dequantize().double()[index[:, 0]] @ x.double()[..., None])[..., 0]
    inner = inner[:, 0::2].relu() * inner[:, 1::2]
    expected = (down.dequantize().double()[index[:, 0]] @ inner[..., None])[..., 0]
    assert (y - expected).norm() <= 2 * 2**-8 * expected.norm()  # Each product's result is rounded.
