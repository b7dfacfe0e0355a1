"""The narrow kernel. Hopper has given the oracle's bits on such sums, so its cases calibrate the MMAs."""

import pytest
import torch

from gemm_amax import gemm
from gemm_amax.nn import BlockScaledLinear
from tests.api import test_gemm
from tests.interpreted.edits import drop, drop_wait, editing
from tests.support.calls import only_route
from tests.support.quantized import as_argument, check_result, exact_operands, label, normal, product
from tools.ptx_interpreter import Fault, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]


def check(m, n, k, pair, tile, splits, route, batch=()):
    a, b = exact_operands(m, n, k, pair, "cpu", batch)
    terms = {"bias": normal(n, seed=1), "alpha": normal(n, seed=2)}
    with only_route(route, tile, splits):
        check_result(gemm(as_argument(a), as_argument(b), **terms), product(a, b, **terms))


@pytest.mark.parametrize(
    ("m", "pair", "tile", "splits", "instruction"),
    [
        (5, (torch.bfloat16, "nvfp4"), 16, 2, "wgmma.mma_async"),
        (11, (torch.float16, "mxfp8"), 32, 1, "wgmma.mma_async"),
        pytest.param(70, ("mxfp8", "mxfp4"), 128, 3, "wgmma.mma_async", marks=pytest.mark.slow),
    ],
    ids=label,
)
def test_on_hopper(hopper, m, pair, tile, splits, instruction):
    check(m, 136, 416, pair, tile, splits, "narrow")
    assert hopper.traces[-1].count(instruction)


@pytest.mark.parametrize(
    ("m", "k", "format", "tile", "splits", "batch"),
    [
        (19, 1696, "nvfp4", 32, 1, ()),  # more steps than stages
        pytest.param(5, 1696, "mxfp8", 16, 1, (), marks=pytest.mark.slow),
        pytest.param(19, 416, "mxfp4", 16, 2, (2,), marks=pytest.mark.slow),
        pytest.param(16, 416, "mxfp8_e5m2", 16, 3, (), marks=pytest.mark.slow),
    ],
    ids=label,
)
def test_bfloat16_rows_are_read_where_they_lie(hopper, m, k, format, tile, splits, batch):
    check(m, 40, k, (torch.bfloat16, format), tile, splits, "narrow in place", batch)
    assert [config.in_place for config in hopper.configs] == [True]


@pytest.mark.parametrize(
    ("arch", "m", "pair", "tile", "splits", "batch"),
    [
        ("sm_100a", 3, (torch.bfloat16, "nvfp4"), 16, 3, ()),
        ("sm_120a", 17, ("mxfp8", "mxfp4"), 16, 2, ()),
        pytest.param("sm_103a", 17, (torch.float16, "mxfp8"), 32, 1, (2,), marks=pytest.mark.slow),
        pytest.param("sm_121a", 65, ("nvfp4", "nvfp4"), 64, 2, (), marks=pytest.mark.slow),
        pytest.param("sm_120a", 33, ("mxfp8", "mxfp8_e5m2"), 64, 1, (), marks=pytest.mark.slow),
    ],
    ids=label,
)
def test_on_blackwell_it_needs_no_rule_relaxed(blackwell, arch, m, pair, tile, splits, batch):
    blackwell.arch, blackwell.relaxed = arch, Relaxed.NOTHING
    check(m, 136, 416, pair, tile, splits, "narrow, mma.sync", batch)
    assert blackwell.traces[-1].count("mma.sync")


@pytest.mark.parametrize(
    ("arch", "m", "format", "tile", "splits"),
    [
        ("sm_120a", 13, "nvfp4", 16, 1),
        pytest.param("sm_100a", 3, "mxfp8", 16, 1, marks=pytest.mark.slow),
        pytest.param("sm_103a", 29, "mxfp4", 32, 2, marks=pytest.mark.slow),
        pytest.param("sm_121a", 16, "mxfp8_e5m2", 16, 3, marks=pytest.mark.slow),
    ],
)
def test_nor_does_it_in_place(blackwell, arch, m, format, tile, splits):
    blackwell.arch, blackwell.relaxed = arch, Relaxed.NOTHING
    check(m, 40, 1184, (torch.bfloat16, format), tile, splits, "narrow in place, mma.sync")


@pytest.mark.parametrize("edit", [drop, drop_wait], ids=["no fence", "no wait for the tokens"])
def test_planted_faults_in_the_reordering_are_caught(hopper, edit):
    hopper.edit = editing(edit("fence.proxy.async"), "in_place")
    with pytest.raises(Fault):
        check(9, 40, 416, (torch.bfloat16, "nvfp4"), 16, 1, "narrow in place")


@pytest.mark.slow
@pytest.mark.parametrize("m", [1, 9, 33])
@pytest.mark.parametrize("pair", test_gemm.FEW_PAIRS, ids=label)
def test_the_ptx_and_the_operands_that_hopper_gets_in_the_gpu_tests(hopper, pair, m):
    hopper.sm_count, hopper.relaxed = 132, Relaxed.NOTHING
    test_gemm.check_the_portable_kernel(pair, m, 136, 416, "cpu")
    assert hopper.configs[-1].portable


def test_a_layers_plan_takes_its_row_count_from_each_call(hopper):
    x, weight = exact_operands(7, 40, 160, (torch.bfloat16, "nvfp4"), "cpu")
    layer = BlockScaledLinear(weight.tensor())
    strided = torch.stack([x, x], -1)[:3, :, 0]
    for rows in (x[:2], x, x[:6].view(2, 3, -1), strided, x[0], x[:0]):
        assert torch.equal(
            layer(rows), product(torch.atleast_2d(rows), weight).bfloat16().view(*rows.shape[:-1], 40)
        )
    assert [config.mainloop for config in hopper.configs] == ["gemv"] * 5  # one launch each


@pytest.mark.parametrize("activations", [None, "mxfp8"])
def test_a_layer_on_blackwell_reads_its_weight_as_it_is_stored(blackwell, activations):
    x, weight = exact_operands(2, 40, 160, (torch.bfloat16, "mxfp4"), "cpu")
    y = BlockScaledLinear(weight.tensor(), activations=activations)(x)
    assert torch.equal(y, product(x, weight).bfloat16())  # MXFP8 holds these inputs
    assert blackwell.configs[-1].name.startswith("gemv_mxfp4_e2m1_bf16")
