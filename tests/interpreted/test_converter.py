"""Few rows by fp4 weights on Blackwell, with its converter to bfloat16 and with a compiler that lacks it."""

import pytest
import torch

from gemm_amax import gemm
from tests.interpreted.edits import editing, replace
from tests.support import oracle
from tests.support.calls import only_route
from tests.support.cases import assert_identical
from tests.support.quantized import Plain, product

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
SLOW = pytest.mark.slow
CONVERTER = "bf16x2.e2m1x2"


def check_every_code_under_every_scale(format, route):
    """A row of `a` picks one element. Scales whose products would overflow bfloat16 give way to a NaN."""
    scales = torch.arange(256 if format == "mxfp4" else 128, dtype=torch.uint8)[:, None]
    scales[253:] = 255
    codes = (torch.arange(32) * 5 + scales) % 16
    b = Plain(format, codes.to(torch.uint8), scales.repeat(1, 1 + (format == "nvfp4")))
    a = torch.eye(32, dtype=torch.bfloat16)[torch.arange(16) * 17 % 32]
    with only_route(route):
        c, _ = gemm(a, b.tensor(), out_dtype=torch.float32)
    assert_identical(c.double(), oracle.round_to(product(a, b), torch.float32))


@pytest.mark.parametrize("has_it", [True, pytest.param(False, marks=SLOW)], ids=["converter", "none"])
@pytest.mark.parametrize("route", ["gemv", pytest.param("narrow, mma.sync", marks=SLOW)])
@pytest.mark.parametrize("format", ["mxfp4", pytest.param("nvfp4", marks=SLOW)])
def test_every_code_under_every_scale(sm120, request, format, route, has_it):
    import cutlass

    if not has_it:
        request.getfixturevalue("older_compiler")
    check_every_code_under_every_scale(format, route)
    assert bool(sm120.traces[-1].count(CONVERTER)) == (has_it and cutlass.target_version(min_version="13.2"))


@SLOW
@pytest.mark.parametrize(
    "edit",
    [replace(r"(e2m1x2 %r\d+, pair)1", r"\g<1>2"), replace(r"\.scaled::n2::ue8m0(.*), low;", r"\1;")],
    ids=["pairs out of order", "no scale"],
)
def test_planted_faults_give_a_wrong_c(sm120, edit):
    sm120.edit = editing(edit, "mma.sync")
    with pytest.raises(AssertionError, match="differ"):
        check_every_code_under_every_scale("mxfp4", "gemv")
