"""The op that quantizes a matrix and its transpose in one pass, for the training recipes."""

import pytest
import torch

from gemm_amax._api import ops
from gemm_amax.float8 import Float8LinearConfig, convert_to_float8_training
from tests.support.both_ways import FORMATS, check_both_ways
from tests.support.quantized import FLOATS, label, varied


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("shape", [(1, 8), (131, 168), (300, 520), (37, 75), (0, 8), (8, 0)], ids=label)
def test_it_gives_the_bits_of_two_calls(format, dtype, shape, device):
    check_both_ways(varied(300, 520)[: shape[0], : shape[1]].to(device, dtype).contiguous(), format)


@pytest.mark.parametrize("format", FORMATS)
def test_views_and_special_values(format, device):
    x = varied(264, 400).to(device, torch.bfloat16)
    x[:, 264:], x[3, 9], x[200, 130] = torch.nan, torch.inf, torch.nan
    for view in (x[5:, :264], x.t(), x[:, 1:9], x[:1].expand(130, -1), x[0, 0].expand(5, 8)):
        check_both_ways(view, format)


@pytest.mark.parametrize(
    ("shape", "format", "message"), [((4, 8), "nvfp4", "format: expected"), ((2, 4, 8), "mxfp8", "a matrix")]
)
def test_refusals(shape, format, message, device):
    with pytest.raises(ValueError, match=message):
        ops.quantize_both_ways(torch.ones(shape, device=device), format)


def test_opcheck(device):
    results = torch.library.opcheck(ops.quantize_both_ways, (varied(131, 168).to(device), "fp8_block"))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("recipe", ["mxfp8", "blockwise"])
@pytest.mark.parametrize("needs_dx", [False, True])
def test_a_backward_pass_uses_it_if_it_has_both_products(recipe, needs_dx, monkeypatch):
    calls, op = [], ops.quantize_both_ways
    monkeypatch.setattr(ops, "quantize_both_ways", lambda x, format: calls.append(x.shape) or op(x, format))
    config = Float8LinearConfig.from_recipe_name(recipe)
    layer = convert_to_float8_training(torch.nn.Linear(40, 24), config=config)
    layer(varied(5, 40).requires_grad_(needs_dx)).sum().backward()
    assert calls == [(5, 24)] * needs_dx
