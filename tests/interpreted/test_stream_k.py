"""The wide kernel on one matrix, whose clusters share the tiles of its last wave."""

import pytest
import torch

from gemm_amax import gemm
from tests.support.calls import on_the_wide_kernel, only_route
from tests.support.few_rows import check_outliers
from tests.support.quantized import as_argument, check_result, exact_operands, label, product

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler, pytest.mark.slow]
BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("tile", "pair", "precision"),
    [(128, (BF16, "nvfp4"), "exact"), (208, (BF16, "mxfp8"), "exact"), (160, ("mxfp8", "mxfp4"), "fast")],
    ids=label,
)
def test_a_share_spans_two_tiles(hopper, tile, pair, precision):
    a, b = exact_operands(5, 264, 352, pair, "cpu")
    with on_the_wide_kernel(tile, 3, -1):
        check_result(gemm(as_argument(a), b.tensor(), precision=precision), product(a, b))
    assert hopper.traces[-1].count("ld.acquire")


@pytest.mark.parametrize(("tile", "format"), [(128, "mxfp8"), (208, "mxfp4")])
def test_float16_with_outliers(hopper, tile, format):
    with on_the_wide_kernel(tile, 1, 0):
        check_outliers("cpu", format, 3, 24, 160)


def test_in_chunks(hopper):
    a, b = exact_operands(5, 40, 1184, (BF16, "nvfp4"), "cpu")
    with only_route("wide in chunks"):
        check_result(gemm(a, b.tensor(), precision="invariant"), product(a, b))
    assert hopper.configs[-1].chunked
