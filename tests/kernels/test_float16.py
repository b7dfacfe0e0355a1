"""float16 tokens on Hopper's main loops, with MX scales far outside that type's range."""

import itertools

import pytest
import torch

from gemm_amax import capabilities, gemm
from tests.support import quantized
from tests.support.calls import on_the_wide_kernel, only_route
from tests.support.few_rows import (
    check_grouped_outliers,
    check_outliers,
)
from tests.support.quantized import MX_FORMATS, product

pytestmark = pytest.mark.gpu
formats = pytest.mark.parametrize("format", MX_FORMATS)


@pytest.fixture
def hopper():
    if capabilities().backend != "sm90":
        pytest.skip("these kernels are Hopper's")


@formats
@pytest.mark.parametrize(("route", "m"), [("gemv", 11), ("narrow, mma.sync", 37)])
def test_on_mma_sync(route, m, format):
    with only_route(route):
        check_outliers("cuda", format, m, 264, 1184)


@pytest.mark.parametrize(("tile", "format"), [(128, "mxfp4"), *itertools.product((32, 64), MX_FORMATS)])
def test_the_narrow_kernel(hopper, tile, format):
    with only_route("narrow", tile):
        check_outliers("cuda", format, tile + 5, 264, 1184)


@formats
@pytest.mark.parametrize("tile", [128, 160, 208, 256])
def test_the_wide_kernel(hopper, tile, format):
    with on_the_wide_kernel(tile, 3, -1):
        check_outliers("cuda", format, tile + 5, 264, 1184)


@formats
@pytest.mark.parametrize(("route", "tile"), [("gemv", None), ("narrow", 8), ("narrow", 64), ("wide", 288)])
def test_the_grouped_kernels(hopper, route, tile, format):
    ends = [3, 3, 40] if tile is None else [90, 280, 600]
    with only_route(f"grouped {route}", tile):
        check_grouped_outliers("cuda", format, ends, 136, 1184)


@pytest.mark.parametrize("m", [8, 128, 1024])
@pytest.mark.parametrize("format", quantized.ALL_FORMATS)
def test_every_element_under_every_scale(format, m):
    """Each token picks one element of each weight, so C holds the decoded values themselves."""
    plain = quantized.exact_operand((256, 1024), format, "cpu")
    plain.codes[:] = torch.arange(1024).to(torch.uint8) % (16 if "4" in format else 0x7C)
    plain.codes[1::2] |= 8 if "4" in format else 0x80
    plain.scales[:] = (torch.arange(256) % 0x7F if format == "nvfp4" else torch.arange(256) % 200 + 20)[
        :, None
    ]
    picks = torch.eye(1024, dtype=torch.float16)[torch.arange(m) * 13 % 1024]
    c, _ = gemm(picks.cuda(), plain.tensor("cuda"), out_dtype=torch.float32)
    assert torch.equal(c.cpu(), product(picks, plain).float())
