"""The oracle against known values, and the checker against wrong results."""

import math

import pytest
import torch

from tests.support import oracle
from tests.support.cases import Case, assert_identical, storage_bytes
from tests.support.oracle import E2M1, E4M3, E5M2, E8M0


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E8M0], ids=str)
def test_tables_agree_with_torch(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    assert_identical(oracle.decode(codes, dtype), codes.view(dtype).double())


def test_fp4_has_its_even_index_in_the_low_nibble():
    packed = torch.tensor([0x10, 0x32, 0x54, 0x76, 0xF9], dtype=torch.uint8).view(1, 5, 1)
    assert oracle.read(packed).flatten().tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6]


def test_fp4_rounds_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -math.inf, math.nan], dtype=torch.float64)
    assert oracle.round_to(values, E2M1).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -6, 6]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, E4M3, E5M2], ids=str)
def test_rounding_agrees_with_torch(dtype):
    values = (torch.arange(2**20) << 12).int().view(torch.float32)
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    assert_identical(
        oracle.round_to(values.double(), dtype), values.clamp(-largest, largest).to(dtype).double()
    )


def test_scale_offsets_follow_the_atom_view():
    atoms = torch.arange(2 * 3 * 512).view(1, 2, 3, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    r, j = torch.arange(200)[:, None], torch.arange(10)
    assert torch.equal(
        oracle.scale_offsets(200, 10, "cpu"), atoms[r % 32, r // 32 % 4, r // 128, j % 4, j // 4, 0]
    )


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda p: p.c[-1, -1].add_(p.amax.item() / 16), id="element"),
        pytest.param(lambda p: p.c[0, 0].fill_(math.nan), id="nan"),
        pytest.param(lambda p: p.amax.mul_(1.001), id="amax"),
        pytest.param(lambda p: storage_bytes(p.c)[-1].zero_(), id="guard"),
    ],
)
def test_checker_notices(damage, dtype, exact):
    problem = Case(c_dtype=dtype, exact=exact, padded=True).build("cpu")
    problem.c.copy_(problem.reference())
    problem.amax.fill_(oracle.amax(problem.reference()))
    problem.check()
    damage(problem)
    with pytest.raises(AssertionError):
        problem.check()
