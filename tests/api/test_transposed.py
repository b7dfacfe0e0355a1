"""dY·W from a stored weight, which every backward pass takes."""

import random

import pytest
import torch

from gemm_amax import GemmAmaxSm90
from gemm_amax._api import quantizers
from gemm_amax._api import transposed as entry
from tests.support import transposed
from tests.support.calls import native_class, only_route
from tests.support.quantized import exact_operand, label
from tests.support.transposed import FORMATS, check_extreme_scales, check_groups

BF16 = torch.bfloat16
ROUNDED = 2.0**-8  # a weight that has been dequantized to bfloat16


@pytest.fixture
def device(grouping_device):
    return grouping_device


@pytest.fixture
def hopper():
    if native_class() is not GemmAmaxSm90:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("seed", range(15))
def test_random_sizes(seed, device):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, rng.randrange(40), rng.randrange(400)]) for _ in range(rng.randrange(1, 6))]
    n, k = rng.choice([1, 24, 129, 256, 300]), 2 * rng.randrange(1, 200)
    check_groups(device, sizes if seed % 3 else sum(sizes), FORMATS[seed % 5], n, k, ROUNDED)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=label)
@pytest.mark.parametrize("global_scales", [(), (3, 1, 1), (3, 37, 1), (37, 1)], ids=str)
def test_global_scales(global_scales, dtype, device):
    each_term = max(transposed.HALF_A_BIT[dtype], 2.0**-15)
    check_groups(device, [2, 0, 3], "nvfp4", 37, 40, each_term, dtype, global_scales)
    if len(global_scales) < 3:
        check_groups(device, 5, "nvfp4", 37, 40, each_term, dtype, global_scales)


@pytest.mark.parametrize("shape", [(0, 2, 8, 32), (5, 0, 8, 32), (5, 2, 0, 32), (5, 2, 8, 0)], ids=str)
def test_empty(shape, device):
    rows, experts, n, k = shape
    b = transposed.weight((experts, n, k), "mxfp4", device)
    assert not transposed.multiply(torch.ones(rows, n, dtype=BF16, device=device), b, [rows] * experts).any()


def test_a_large_weight_is_dequantized_a_slab_at_a_time(device, monkeypatch):
    rows, dequantize = [], quantizers.dequantize
    monkeypatch.setattr(entry, "SLAB_BYTES", 128 * 64 * 4)
    monkeypatch.setattr(quantizers, "dequantize", lambda *a: rows.append(len(a[0][0][0])) or dequantize(*a))
    check_groups(device, 5, "nvfp4", 300, 64, 2.0**-21, torch.float32, (300, 1))
    assert rows == [128, 128, 44]


@pytest.mark.parametrize(
    ("shape", "ends", "message"),
    [
        ((4, 9), [1, 4], "^grad: expected shape"),
        ((4, 8), [4], "^offs: expected"),
        ((4, 8), None, "^b: expected"),
    ],
)
def test_the_op_refuses_what_a_kernel_would_read_past(shape, ends, message, device):
    b = transposed.weight((2, 8, 32), "mxfp4", device)
    with pytest.raises(ValueError, match=message):
        transposed.multiply(exact_operand(shape, BF16, device), b, ends)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "name", "tile"),
    [(format, *each) for format in FORMATS for each in transposed.grouped_kernels(format)],
)
def test_each_grouped_kernel(hopper, format, name, tile):
    with only_route(name, tile):
        check_groups("cuda", [1, 97, 0, 145, 193, 225, 257, 600] * 3, format, n=1448, k=2880)
        if format in ("mxfp4", "mxfp8", "nvfp4"):
            check_extreme_scales("cuda", [2, 0, 300, 0], format)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [128, 208, 256])
@pytest.mark.parametrize("format", FORMATS)
def test_each_kernel_for_one_matrix(hopper, format, tile):
    with only_route("wide, transposed", tile):
        for rows, n, k in ((3, 4104, 160), (1500, 1448, 2880)):
            check_groups("cuda", rows, format, n, k)
