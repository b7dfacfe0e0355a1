"""The ops around the products of a layer of experts, against plain Python."""

import itertools

import pytest
import torch

from gemm_amax._api import ops
from tests.support import activated_rows
from tests.support.activations import ACTIVATIONS, GPT_OSS
from tests.support.quantized import assert_same_bits, label, normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Tokens, choices, columns, experts, and the dtypes of the tokens, the indices and the weights.
CASES = [
    (1, 1, 8, 1, BF16, torch.int64, F32),
    (3, 11, 1032, 4, F16, torch.int32, BF16),
    (16, 8, 8, 70, BF16, torch.int64, F32),  # the most that one launch takes, with CTAs that have no token
    (43, 3, 1032, 4, F16, torch.int32, BF16),
    (67, 5, 12, 9, F32, torch.int64, F16),
    (2, 4, 39, 3, BF16, torch.int64, BF16),
    pytest.param(530, 8, 8, 2, BF16, torch.int64, F32, marks=pytest.mark.slow),  # two batches for each warp
]
every_case = pytest.mark.parametrize(
    ("tokens", "k", "h", "experts", "dtype", "index_dtype", "weight_dtype"), CASES, ids=label
)


def choices(tokens, k, experts, dtype):
    """Some are of absent experts, and among those one whose low word is that of a present one."""
    index = torch.randint(-1, experts + 1, (tokens, k), generator=torch.Generator().manual_seed(tokens))
    index[0, 0], index[1:2, -1] = experts - 1, 2**32 if dtype == torch.int64 else -(2**31)
    return index.to(dtype)


def check(device, tokens, k, h, experts, dtype, index_dtype, weight_dtype):
    x, index = normal(tokens, h).to(dtype), choices(tokens, k, experts, index_dtype)
    flat = index.flatten().tolist()
    order = sorted((choice for choice, e in enumerate(flat) if 0 <= e < experts), key=flat.__getitem__)
    right = (
        torch.full((tokens * k,), -1).index_put((torch.tensor(order),), torch.arange(len(order))).view(-1, k)
    )

    rows, ends, positions = ops.scatter(x.to(device), index.to(device), experts)
    assert ends.tolist() == list(itertools.accumulate(map(flat.count, range(experts))))
    assert positions.tolist() == right.tolist()
    assert_same_bits(rows[: len(order)].cpu(), x[[choice // k for choice in order]])

    # Small integers and quarters, whose sums are exact.
    results, weights = (4 * normal(tokens * k, h)).round().float(), (4 * normal(tokens, k)).round() / 4
    expected = (results[right].double() * (weights * (right >= 0))[..., None]).sum(1)
    results[len(order) :], weights[right < 0] = torch.nan, torch.nan
    results = results.to(device, dtype if k < 11 else F32)
    sums = ops.combine(results, positions, weights.to(device, weight_dtype), dtype)
    assert sums.dtype == dtype
    assert torch.equal(sums.cpu(), expected.to(dtype))


@every_case
def test_there_and_back(device, tokens, k, h, experts, dtype, index_dtype, weight_dtype):
    check(device, tokens, k, h, experts, dtype, index_dtype, weight_dtype)


@pytest.mark.gpu
def test_a_large_batch_on_512_experts():
    check("cuda", 4099, 10, 2048, 512, BF16, torch.int64, BF16)


def test_views(device):
    x, index = normal(17, 6).float().to(device).T[:, 1:], choices(4, 6, 3, torch.int64).to(device).T
    rows, ends, positions = ops.scatter(x, index, 3)
    again = ops.scatter(x.contiguous(), index.contiguous(), 3)
    assert_same_bits((rows[: ends[-1]], ends, positions), (again[0][: ends[-1]], *again[1:]))
    weights = normal(4, 6).float().to(device).T
    assert_same_bits(
        ops.combine(rows, positions, weights, F32), ops.combine(rows, positions, weights.contiguous(), F32)
    )


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS], ids=str)
def test_each_activation_and_its_backward_pass(activation, device):
    activated_rows.check(device, activation=activation)


@pytest.mark.parametrize("activation", [None, GPT_OSS], ids=["plain", "gated"])
@pytest.mark.parametrize("shape", activated_rows.SHAPES, ids=label)
def test_activated_rows(shape, activation, device):
    activated_rows.check(device, *shape, activation)


@pytest.mark.gpu
def test_a_large_batch_of_activated_rows():
    activated_rows.check("cuda", 1031, 4, 5760, BF16, BF16, F32)
