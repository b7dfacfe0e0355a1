"""The streaming kernel. Hopper has given the oracle's bits on such sums, so its cases calibrate the MMAs."""

from unittest import mock

import pytest
import torch

from gemm_amax import gemm
from gemm_amax._routes.sm90 import costs
from gemm_amax._routes.streaming import Streaming
from tests.calls import only_route
from tests.quantized import as_argument, check_result, exact_operands, label, normal, product

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]


def check(m, n, k, pair, tile, splits, batch=()):
    a, b = exact_operands(m, n, k, pair, "cpu", batch)
    terms = {"bias": normal(n, seed=1), "alpha": normal(n, seed=2)}
    with (
        only_route(Streaming()),
        mock.patch.object(costs, "streaming", return_value=costs.Streaming(0, tile, splits)),
    ):
        check_result(gemm(as_argument(a), as_argument(b), **terms), product(a, b, **terms))


@pytest.mark.parametrize(
    ("m", "pair", "tile", "splits", "instruction"),
    [
        (5, (torch.bfloat16, "nvfp4"), 8, 2, "mma.sync"),
        (11, (torch.float16, "mxfp8"), 16, 1, "wgmma.mma_async"),
        pytest.param(70, ("mxfp8", "mxfp4"), 128, 3, "wgmma.mma_async", marks=pytest.mark.slow),
    ],
    ids=label,
)
def test_on_hopper(hopper, m, pair, tile, splits, instruction):
    check(m, 136, 416, pair, tile, splits)
    assert hopper.traces[-1].count(instruction)
