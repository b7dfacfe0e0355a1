"""`gemm_amax.mxfp`: triton_kernels' four functions. Both forms of each are held to the same oracle."""

import math

import pytest
import torch

from gemm_amax import mxfp
from gemm_amax.mxfp import DequantScaleRoundingMode
from tests.support import quantized
from tests.support.cases import assert_identical, bits
from tests.support.oracle import E4M3, E5M2
from tests.support.quantized import FLOATS, assert_same_bits, every_finite, label, varied

UP, DOWN = DequantScaleRoundingMode.ROUND_UP, DequantScaleRoundingMode.ROUND_DOWN
FORMAT_OF = {E4M3: "mxfp8", E5M2: "mxfp8_e5m2", torch.uint8: "mxfp4"}
DOWNCASTS = (mxfp.downcast_to_mxfp, mxfp.downcast_to_mxfp_torch)
UPCASTS = (mxfp.upcast_from_mxfp, mxfp.upcast_from_mxfp_torch)

quant_types = pytest.mark.parametrize("quant_type", FORMAT_OF, ids=label)
modes = pytest.mark.parametrize("mode", [UP, DOWN], ids=["up", "down"])
downcasts = pytest.mark.parametrize("downcast", DOWNCASTS, ids=["plain", "torch"])
upcasts = pytest.mark.parametrize("upcast", UPCASTS, ids=["plain", "torch"])


def check(x, quant_type, axis, mode=UP):
    plain = quantized.quantize(x.movedim(axis, -1), FORMAT_OF[quant_type], "rceil" if mode == UP else "down")
    expected = plain.data.movedim(-1, axis).view(quant_type), plain.scales.movedim(-1, axis)
    for downcast, upcast in zip(DOWNCASTS, UPCASTS, strict=True):
        tensor, scale = downcast(x, quant_type, axis, mode)
        assert_same_bits((tensor, scale), expected)
        values = upcast(tensor, scale, x.dtype, axis)
        assert values.dtype == x.dtype
        assert tensor.device == scale.device == values.device == x.device
        assert_identical(values.double().cpu(), plain.dequantize(x.dtype).movedim(-1, axis))


@quant_types
@modes
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_any_axis_with_a_short_last_block(quant_type, mode, dtype, axis, device):
    check(varied(34, 6, 70, dtype=dtype).to(device), quant_type, axis, mode)


@quant_types
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2,), 0),
        ((100,), -1),
        ((256, 384), 0),
        ((256, 384), 1),
        ((3, 128, 136), 1),
        ((0, 32), 1),
        ((0, 4), 0),
    ],
    ids=label,
)
def test_shapes(quant_type, shape, axis, device):
    check(varied(*shape).to(device), quant_type, axis)


@pytest.mark.parametrize("quant_type", [E4M3, E5M2], ids=label)
def test_fp8_takes_an_odd_axis(quant_type, device):
    for axis in (0, 1):
        check(varied(33, 5).to(device), quant_type, axis)


@quant_types
@pytest.mark.parametrize("axis", [0, 1])
def test_views(quant_type, axis, device):
    x = varied(132, 200).to(device)
    for view in (x.T, x[1:67, 3:99], x[::2, ::4]):
        check(view, quant_type, axis)


@quant_types
@modes
def test_every_finite_bfloat16(quant_type, mode, device):
    check(every_finite(torch.bfloat16).view(-1, 2).to(device), quant_type, 1, mode)


@quant_types
@modes
def test_zero_and_nan_blocks(quant_type, mode, device):
    x = torch.ones(96, 4, device=device)
    x[:32, 0], x[40, 1] = 0, math.nan
    check(x, quant_type, 0, mode)


@downcasts
def test_known_scale_bytes(downcast, device):
    x = torch.tensor([4.0, 5.0, 6.0, 7.0], device=device).repeat(2, 1)
    assert downcast(x, torch.uint8, 0)[1].tolist() == [[127, 127, 127, 128]]
    _, scale = downcast(src_tensor=x, out_quant_type=torch.uint8, axis=0, DEQUANT_SCALE_ROUNDING_MODE=DOWN)
    assert scale.tolist() == [[126, 126, 127, 127]]


@downcasts
@upcasts
def test_fp4_ties_go_to_even(downcast, upcast, device):
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device=device)
    tensor, scale = downcast(x, torch.uint8, 0)
    assert tensor.tolist() == [0x20, 0x42, 0x64, 0x76]
    assert upcast(tensor=tensor, scale=scale, target_dtype=torch.half, axis=0).tolist() == [
        0,
        1,
        1,
        2,
        2,
        4,
        4,
        6,
    ]


@upcasts
@quant_types
def test_upcast_takes_tensors_stored_in_any_order(upcast, quant_type, device):
    plain = quantized.exact_operand((40, 70), FORMAT_OF[quant_type], device)
    tensor, scale = plain.data.T.contiguous().view(quant_type), plain.scales.T.contiguous()
    assert_identical(upcast(tensor, scale, torch.float32, 0).double(), plain.dequantize().T)
    assert_identical(upcast(tensor.T, scale.T, torch.float32, 1).double(), plain.dequantize())


@quant_types
def test_both_forms_agree_on_infinity(quant_type, device):
    x = torch.tensor([[math.inf, 1.0], [-3e38, -math.inf]])
    for mode in (UP, DOWN):
        tensor, scale = mxfp.downcast_to_mxfp_torch(x, quant_type, 1, mode)
        for downcast in DOWNCASTS:
            assert_same_bits(downcast(x.to(device), quant_type, 1, mode), (tensor, scale))
        assert bits(tensor).any()


@downcasts
@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((torch.ones(4, 32, dtype=torch.int32), E4M3, 1), "src_tensor"),
        ((torch.ones(4, 32), torch.float16, 1), "out_quant_type"),
        ((torch.ones(4, 32), E4M3, 2), "axis"),
        ((torch.ones(4, 32), E4M3, -3), "axis"),
        ((torch.ones(3, 32), torch.uint8, 0), "(src_tensor|axis)"),
        ((torch.ones(4, 32), E4M3, 1, "up"), "DEQUANT_SCALE_ROUNDING_MODE"),
    ],
)
def test_downcast_refusals(downcast, arguments, name):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        downcast(*arguments)


@upcasts
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"tensor": torch.ones(4, 32)}, "tensor"),
        ({"scale": torch.ones(4, 1, dtype=torch.uint8)}, "scale"),
        ({"scale": torch.ones(3, 2, dtype=torch.uint8)}, "scale"),
        ({"scale": torch.ones(4, 2)}, "scale"),
        ({"target_dtype": torch.int32}, "target_dtype"),
        ({"axis": 2}, "axis"),
    ],
)
def test_upcast_refusals(upcast, change, name):
    tensor, scale = torch.ones(4, 32, dtype=torch.uint8), torch.ones(4, 2, dtype=torch.uint8)
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        upcast(**{"tensor": tensor, "scale": scale, "target_dtype": torch.bfloat16, "axis": 1} | change)
