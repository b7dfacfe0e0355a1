"""MXFP8 × MXFP4 on the dense tcgen05 kernel, for which TMA pads the weights."""

from unittest import mock

import pytest
import torch

from gemm_amax import gemm
from gemm_amax._routes import tcgen05
from gemm_amax_kernels.config.tcgen05 import Tcgen05Config
from tests.interpreted.edits import editing, replace
from tests.support.quantized import check_result, exact_operands, label, normal, product
from tools.ptx_interpreter import Fault, Kind

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
BF16, SLOW = torch.bfloat16, pytest.mark.slow


def check(gpu, k, tile=(128, 128), kind="mxfp8", dtype=BF16, batch=(), m=130, n=8):
    a, b = exact_operands(m, n, k, (kind, "mxfp4"), "cpu", batch)
    bias = normal(n, seed=1)
    with mock.patch.object(tcgen05, "choose_tiling", return_value=(tile, (tile[0] // 128, 1))):
        check_result(gemm(a.tensor(), b.tensor(), bias=bias, out_dtype=dtype), product(a, b, bias), dtype)
    assert [(type(each), each.padded, each.tile_m, each.tile_n) for each in gpu.configs] == [
        (Tcgen05Config, "b", *tile)
    ]


@pytest.mark.parametrize(
    ("k", "tile", "kind", "dtype", "batch"),
    [
        (192, (128, 128), "mxfp8", BF16, (2,)),
        (320, (256, 256), "mxfp8_e5m2", torch.float32, ()),
        pytest.param(128, (256, 128), "mxfp8", torch.float16, (2,), marks=SLOW),
        pytest.param(1088, (256, 128), "mxfp8_e5m2", torch.float8_e4m3fn, (), marks=SLOW),
        pytest.param(256, (128, 128), "mxfp8_e5m2", torch.float8_e5m2, (), marks=SLOW),
        pytest.param(1024, (256, 256), "mxfp8", BF16, (2,), marks=SLOW),
    ],
    ids=label,
)
def test_tiles_types_and_a_short_last_stage(blackwell, k, tile, kind, dtype, batch):
    """The interpreter lets TMA read nothing past the weights' last byte."""
    blackwell.sm_count = 2
    check(blackwell, k, tile, kind, dtype, batch, n=270)


@pytest.mark.usefixtures("cublas")
@pytest.mark.parametrize("k", [64, 160])
def test_a_k_that_tma_cannot_pad_goes_to_another_route(blackwell, k):
    a, b = exact_operands(130, 8, k, ("mxfp8", "mxfp4"), "cpu")
    check_result(gemm(a.tensor(), b.tensor()), product(a, b))
    assert [config.name.split("_")[0] for config in blackwell.configs] == [
        "dequantize",
        "dequantize",
        "finish",
    ]


def test_weights_that_are_aligned_to_only_16_bytes(blackwell):
    a, b = exact_operands(130, 8, 128, ("mxfp8", "mxfp4"), "cpu")
    weight = b.tensor()
    stored = weight._elements
    weight._elements = stored.new_empty(stored.numel() + 16)[16:].view_as(stored).copy_(stored)
    assert weight._elements.data_ptr() % 32 == 16
    check_result(gemm(a.tensor(), weight), product(a, b))


def test_counting_the_gaps_as_copied_bytes_is_caught(blackwell):
    blackwell.edit = editing(replace(r"(expect_tx[^;]*, )25600;", r"\g<1>33792;"))
    with pytest.raises(Fault) as caught:
        check(blackwell, 128)
    assert caught.value.kind is Kind.DEADLOCK


def test_a_short_stage_that_is_read_from_its_start_is_caught(blackwell):
    blackwell.edit = editing(replace(r"max\.s32\s+(%r\d+), %r\d+, 0;(?=[^@]*tcgen05\.cp)", r"mov.b32 \1, 0;"))
    with pytest.raises(AssertionError, match="differ"):
        check(blackwell, 192)
