"""Decoding, rounding, special values and amax."""

import math

import pytest
import torch

from gemm_amax import capabilities
from tests.support import oracle
from tests.support.calls import compiled, run, wrap
from tests.support.cases import FORMATS, MAIN_FORMATS, UNPACKED_OUTPUTS, Case, input_majors, outputs
from tests.support.oracle import E2M1, E4M3, E5M2

pytestmark = pytest.mark.every_route
LAYOUTS = [
    (format, majors) for format in FORMATS for majors in input_majors(format) if majors in ("kk", "mn")
]
OTHER = {"a": "b", "b": "a"}


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(("format", "majors"), LAYOUTS)
def test_every_element_code(format, majors, side, device):
    """One code to a row, so each element of C is a single product. Each batch shifts it along K."""
    problem = Case(256, 256, 64, 4, format, majors).build(device)
    count = len(oracle.VALUES[getattr(problem.format, side)])
    codes = problem.full(side, 0).to(torch.uint8)
    rows = torch.arange(256, device=device)
    for batch in range(4):
        codes[rows, (rows + rows // 16 + batch) % 64, batch] = (rows % count).to(torch.uint8)
    problem.write(side, codes)
    run(problem).check()


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize(("format", "majors"), LAYOUTS)
def test_every_scale_byte(format, majors, side, device):
    problem = Case(256, 256, 160, 1, format, majors).build(device)
    problem.fill(OTHER[side], 1.0)
    rows = torch.arange(256, device=device)
    columns = rows * 7 % 160
    # Large elements for small scales and the reverse keep each product a normal bfloat16.
    elements = problem.full(side, 0.0)
    elements[rows, columns, 0] = torch.where(rows < 128, 6.0, -1.5).double()
    problem.write(side, elements)
    scales = oracle.encode(problem.full(side, 1.0, scales=True), problem.format.scale)
    # Blackwell's E4M3 scales are unsigned: the ISA leaves a set top bit undefined.
    unsigned = problem.format.scale == E4M3 and capabilities(device).backend in ("sm100", "sm120")
    scales[rows, columns // problem.format.block, 0] = (rows % 128 if unsigned else rows).to(torch.uint8)
    problem.write_scales(side, scales)
    run(problem).check()


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_scale_byte_zero_is_not_zero(format, side, device):
    problem = Case(8, 8, 32, format=format).build(device)
    problem.fill(side, 1.0, scale=2.0**-127)
    problem.fill(OTHER[side], 1.0, scale=2.0**127)
    run(problem).check()
    assert problem.amax.item() == 32


@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_nan_scale_makes_a_block_of_zeros_nan(format, device):
    problem = Case(format=format).build(device)
    problem.fill("b", 0.0)
    scales = problem.full("b", 1.0, scales=True)
    scales[-1, -1] = math.nan
    problem.write_scales("b", scales)
    run(problem).check()
    assert problem.c[:, -1].isnan().all()
    assert problem.amax.isnan()


@pytest.mark.parametrize(("c_dtype", "c_major"), outputs("nvfp4"), ids=str)
def test_rounding_from_underflow_to_overflow(c_dtype, c_major, device):
    """Single products from 2^-19 to 3e6, ties among them, and a row of NaN."""
    problem = Case(128, 128, 32, 4, "nvfp4", c_dtype=c_dtype, c_major=c_major).build(device)
    for side, firsts in (("a", [1, 1, -3, 0.5]), ("b", [1, -1, 6, 1])):
        elements = problem.full(side, 0.0)
        elements[:, 0] = torch.tensor(firsts, dtype=torch.float64, device=device)
        problem.write(side, elements)
        codes = torch.arange(128, device=device).clamp(max=127 if side == "a" else 126)
        problem.write_scales(side, codes.to(torch.uint8)[:, None, None].expand(128, 2, 4))
    run(problem).check()


@pytest.mark.parametrize("c_dtype", [*UNPACKED_OUTPUTS[1:], E2M1], ids=str)
def test_c_is_rounded_once(c_dtype, device):
    """A tie plus 2^-20 rounds up, unless it went through a 16-bit type on the way."""
    spacing = 2.0 ** -oracle.PRECISION[c_dtype][0]
    problem = Case(3, 32, 96, format="mxfp4", c_dtype=c_dtype).build(device)
    problem.fill("b", 1.0)
    elements, scales = problem.full("a", 0.0), problem.full("a", 1.0, scales=True)
    elements[:, 0] = elements[:, 32] = 1
    elements[0, 64], elements[2, 64] = -1, 1
    scales[:, 1], scales[:, 2] = spacing / 2, 2.0**-20
    problem.write("a", elements)
    problem.write_scales("a", scales)
    run(problem).check()
    assert oracle.read(problem.c)[:, 0, 0].tolist() == [1, 1, 1 + spacing]
    assert problem.amax.item() == 1 + spacing / 2 + 2.0**-20


@pytest.mark.parametrize(
    ("c_dtype", "stored"),
    [(torch.bfloat16, 2.0**25), (torch.float16, math.inf), (E4M3, 448), (E5M2, 57344), (E2M1, 6)],
    ids=str,
)
def test_amax_is_taken_before_saturation(c_dtype, stored, device):
    problem = Case(5, 32, 32, format="mxfp4", c_dtype=c_dtype).build(device)
    problem.fill("a", -1.0, scale=2.0**10)
    problem.fill("b", 1.0, scale=2.0**10)
    run(problem)
    assert (oracle.read(problem.c) == -stored).all()
    assert problem.amax.item() == 2.0**25


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("c_dtype", UNPACKED_OUTPUTS, ids=str)
def test_inf_in_a_ragged_c_gives_amax_inf(c_dtype, side, device):
    """Beyond the edge of C, a tile holds Inf × 0. That NaN is not an element."""
    problem = Case(130, 144, 48, format="mxfp8_e5m2", c_dtype=c_dtype).build(device)
    problem.fill(OTHER[side], 1.0)
    elements = problem.full(side, 1.0)
    elements[0, 0], elements[-1, -1] = math.inf, -math.inf
    problem.write(side, elements)
    run(problem).check()
    assert problem.amax.item() == math.inf


@pytest.mark.parametrize("c_major", ["n", "m"])
@pytest.mark.parametrize(("row", "column", "batch"), [(0, 0, 0), (259, 0, 1), (77, 263, 0), (259, 263, 2)])
def test_amax_finds_one_negative_peak(row, column, batch, c_major, device):
    problem = Case(260, 264, 32, 3, c_major=c_major).build(device)
    for side, index, peak in (("a", row, -16.0), ("b", column, 16.0)):
        problem.fill(side, 1.0)
        elements = problem.full(side, 1.0)
        elements[index, :, batch] = peak
        problem.write(side, elements)
    run(problem).check()
    assert problem.amax.item() == 32 * 256


@pytest.mark.parametrize("element", [0.0, -1.0])
@pytest.mark.parametrize("old", [-math.inf, -1e9, -0.0, 0.0, 5.0, 1e9, math.inf])
def test_execute_merges_into_amax(old, element, device):
    problem = Case(k=32).build(device)
    problem.fill("a", element)
    problem.fill("b", 1.0)
    problem.amax.fill_(old)
    assert run(problem).amax.item() == max(old, 32 * abs(element))


@pytest.mark.parametrize("case", [Case(), Case(m=0), Case(k=0)], ids=str)
@pytest.mark.parametrize("nan_bits", [0x7FC00000, -0x400000], ids=["positive", "negative"])
def test_an_old_nan_stays(nan_bits, case, device):
    problem = case.build(device)
    problem.amax.view(torch.int32).fill_(nan_bits)
    assert run(problem).amax.isnan()


def test_a_new_nan_replaces_an_old_inf(device):
    problem = Case().build(device)
    problem.fill("a", math.nan)
    problem.amax.fill_(math.inf)
    assert run(problem).amax.isnan()


def test_amax_accumulates_over_calls(device):
    problem = Case(k=32).build(device)
    problem.fill("b", 1.0)
    op = compiled(problem)
    for element, expected in ((2.0, 64), (1.0, 64), (-4.0, 128)):
        problem.fill("a", element)
        op.execute(*problem.tensors)
        assert problem.amax.item() == expected


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1)], ids=str)
def test_amax_of_any_rank_leaves_its_neighbours_alone(shape, device):
    problem = Case().build(device)
    buffer = torch.full((9,), -1.0, device=device)
    problem.amax = buffer[4].view(shape)
    run(problem).check()
    assert buffer[:4].tolist() == buffer[5:].tolist() == [-1] * 4


@pytest.mark.parametrize(
    "case",
    [
        *(Case(**{axis: 0}, format=format) for axis in "mnlk" for format in ("mxfp8", "nvfp4")),
        Case(k=0, l=2, majors="mn", c_dtype=E4M3, c_major="m", padded=True),
        Case(k=0, l=2, format="mxfp4", c_dtype=E2M1, padded=True),
    ],
    ids=str,
)
def test_empty_problems(case, device):
    problem = case.build(device)
    run(problem).check()
    assert problem.amax.item() == 0
    problem.check_result(*wrap(problem))
    problem.amax.fill_(3.0)
    assert run(problem).amax.item() == 3


def test_subnormal_results_survive(device):
    problem = Case(8, 8, 32, format="mxfp4").build(device)
    problem.fill("a", 1.0, scale=2.0**-70)
    problem.fill("b", 1.0, scale=2.0**-65)
    run(problem).check()
    assert problem.amax.item() == 2.0**-130
