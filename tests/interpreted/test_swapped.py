"""The tcgen05 kernel for few rows, through `gemm`, the operator and a layer."""

import math
from unittest import mock

import pytest
import torch

from api_base.device import Device
from gemm_amax import GemmAmax, gemm
from gemm_amax._routes import tcgen05
from gemm_amax.nn import BlockScaledLinear
from tests.api import test_numbers
from tests.interpreted.edits import drop, drop_wait, editing, replace
from tests.support.calls import only_route, run
from tests.support.cases import Case
from tests.support.oracle import E2M1
from tests.support.quantized import check_result, exact_operands, label, normal, product, with_global_scales
from tools.ptx_interpreter import Fault, Kind

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NVFP4, MIXED = ("nvfp4", "nvfp4"), ("mxfp8", "mxfp4")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def splitting(splits):
    return mock.patch.object(tcgen05, "choose_splits", return_value=splits)


def check(gpu, m, k, pair, splits, dtype=BF16, batch=(), n=139):
    a, b = exact_operands(m, n, k, pair, "cpu", batch)
    a, b = with_global_scales(a, (*batch, m, 1)), with_global_scales(b, (*batch, n, 1), seed=1)
    terms = {"bias": normal(n, seed=1), "alpha": normal(n, seed=2)}
    with splitting(splits):
        check_result(gemm(a.tensor(), b.tensor(), out_dtype=dtype, **terms), product(a, b, **terms), dtype)
    assert gpu.configs[-1].is_swapped
    assert gpu.traces[-1].launch.cluster == (splits, 1, 1)


# Every pair of operands meets every tile.
@pytest.mark.parametrize(
    ("m", "tile", "k", "pair", "splits", "dtype", "batch"),
    [
        (1, 8, 832, NVFP4, 3, BF16, ()),
        (17, 32, 448, MIXED, 4, F32, (2,)),
        (33, 128, 288, ("mxfp8", "mxfp8_e5m2"), 2, F16, ()),
        slow(8, 8, 192, ("mxfp8_e5m2", "mxfp4"), 1, E4M3, ()),
        slow(5, 8, 544, ("mxfp8_e5m2", "mxfp8"), 4, F32, (3,)),
        slow(7, 8, 288, ("mxfp4", "mxfp4"), 2, E5M2, ()),
        slow(32, 32, 96, NVFP4, 1, F16, (2,)),
        slow(9, 32, 768, ("mxfp4", "mxfp4"), 3, BF16, ()),
        slow(31, 32, 256, ("mxfp8", "mxfp8"), 2, E4M3, ()),
        slow(128, 128, 1056, NVFP4, 4, F32, ()),
        slow(100, 128, 512, ("mxfp4", "mxfp4"), 2, F16, (2,)),
        slow(65, 128, 384, MIXED, 3, BF16, ()),
    ],
    ids=label,
)
def test_operands_tiles_and_splits(blackwell, m, tile, k, pair, splits, dtype, batch):
    check(blackwell, m, k, pair, splits, dtype, batch)
    assert blackwell.configs[-1].tile_tokens == tile


def test_the_ring_wraps_in_each_split(blackwell):
    blackwell.arch = "sm_103a"
    check(blackwell, 9, 128 * 23, ("mxfp8", "mxfp8"), 2, n=8)
    assert blackwell.traces[-1].most_phases >= 2


def test_only_the_weights_leave_l2_first(blackwell):
    check(blackwell, 1, 256, NVFP4, 1, n=8)
    trace = blackwell.traces[-1]
    assert (trace.count("cp.async.bulk.tensor", "cache_hint"), trace.count("cp.async.bulk.tensor")) == (1, 4)


@pytest.mark.parametrize(
    "case",
    [
        Case(3, 160, 544, 2, "nvfp4", c_dtype=E2M1, padded=True),
        slow(Case(144, 16, 272, 1, c_major="m", padded=True)),
        *(slow(Case(m, 136, 544, 1, "mxfp4_block16")) for m in (8, 9, 33)),
    ],
    ids=str,
)
def test_the_operator(blackwell, case):
    with splitting(2):
        run(case.build("cpu"), GemmAmax).check()
    assert blackwell.configs[-1].is_swapped


def test_special_values(blackwell):
    with only_route("tcgen05 swapped"):
        test_numbers.test_an_old_nan_stays(-0x400000, Case(8, 40, 128), "cpu")
    problem = Case(2, 8, 128).build("cpu")
    problem.fill("a", math.nan)
    assert run(problem, GemmAmax).amax.isnan()
    assert all(config.is_swapped for config in blackwell.configs)


@pytest.mark.parametrize(
    ("tiles", "steps", "splits"), [(32, 16, 4), (48, 16, 3), (224, 16, 1), (148, 56, 1), (32, 1, 1)], ids=str
)
def test_k_is_split_to_fill_the_gpu(tiles, steps, splits):
    assert tcgen05.choose_splits(tiles, steps, Device("sm_100a", "B200", 148)) == splits


def test_a_layer_with_quantized_activations(blackwell):
    x, weight = exact_operands(2, 40, 192, (BF16, "mxfp4"), "cpu")
    y = BlockScaledLinear(weight.tensor(), activations="mxfp8")(x)
    assert torch.equal(y, product(x, weight).bfloat16())  # MXFP8 holds these inputs
    assert blackwell.configs[-1].name == "swapped_tcgen05_mxfp8_by_mxfp4_8"


FAULTS = {
    "no wait for the accumulator": (drop_wait("tcgen05.ld"), {Kind.RACE, Kind.UNWRITTEN}),
    "the sums are not released": (replace(r"cluster\.arrive;", "cluster.arrive.relaxed;"), {Kind.RACE}),
    "no wait for the readers of the sums": (drop("barrier.cluster.wait", -1), {Kind.EARLY_EXIT}),
    "no wait for the kernel before": (drop("griddepcontrol.wait"), {Kind.RACE}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught(blackwell, name):
    edit, kinds = FAULTS[name]
    blackwell.edit = editing(edit)
    with pytest.raises(Fault) as caught:
        check(blackwell, 3, 512, NVFP4, 2, n=8)
    assert caught.value.kind in kinds, caught.value
