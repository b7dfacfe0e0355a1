"""The GEMV kernel, and float16's outliers. On Blackwell they need no rule relaxed."""

import pytest
import torch

from gemm_amax import Gated
from tests.api.test_grouped import SENSELESS, operands, reference, run
from tests.interpreted.edits import drop, editing
from tests.nn import test_experts as layers
from tests.support.activations import GPT_OSS, activated
from tests.support.calls import choosing_experts, only_route
from tests.support.few_rows import check_gemv, check_grouped_outliers, check_outliers
from tests.support.quantized import check_result, check_within, label, normal
from tools.ptx_interpreter import Fault, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SLOW = pytest.mark.slow


@pytest.fixture
def strict(sm120):
    sm120.relaxed = Relaxed.NOTHING
    return sm120


@pytest.mark.parametrize(
    ("arch", "pair", "tile", "slices", "m", "batch", "dtype"),
    [
        ("sm_120a", (BF16, "nvfp4"), (16, 32), 3, 19, (), BF16),
        pytest.param("sm_100a", (F16, "mxfp8"), (8, 16), 1, 9, (2,), F32, marks=SLOW),
        pytest.param("sm_103a", (BF16, "mxfp8_e5m2"), (8, 32), 4, 1, (), F16, marks=SLOW),
        pytest.param("sm_121a", ("nvfp4", "nvfp4"), (8, 16), 2, 5, (2,), torch.float8_e4m3fn, marks=SLOW),
        pytest.param("sm_90a", ("mxfp8", "mxfp4"), (8, 32), 2, 3, (), BF16, marks=SLOW),
    ],
    ids=label,
)
def test_a_product(strict, arch, pair, tile, slices, m, batch, dtype):
    strict.arch = arch
    check_gemv("cpu", pair, tile, slices, m, 41, 416, batch, dtype)
    assert strict.traces[-1].count("mma.sync")


def test_sorted_rows_with_a_gate(strict):
    a, b, ends = operands([3, 0, 7, 1], "cpu", (BF16, "mxfp4"), n=40, k=160, unused=2)
    b.scales[2, :, 1] += 8  # which takes the other branch
    bias = normal(4, 40)
    with only_route("grouped gemv", splits=2):
        result = run(a, b, ends, bias=bias, activation=GPT_OSS)
    check_within(1e-6, result, activated(reference(a, b, ends, bias), GPT_OSS))


@SLOW
@pytest.mark.parametrize("given", SENSELESS, ids=str)
def test_senseless_ends_are_clamped(strict, given):
    a, b, _ = operands([10, 0, 0], "cpu", (BF16, "mxfp4"), n=8, k=32)
    with only_route("grouped gemv"):
        check_result(run(a, b, given), reference(a, b, SENSELESS[given]), F32)


def check_a_layer(dtype=BF16):
    sizes = {"experts": 3, "hidden": 32}
    layer = layers.make("nvfp4", activation=Gated(), inner=32, **sizes)
    x, index, weights = layers.routed("cpu", 2, 2, dtype=dtype, **sizes)
    index[1, 0] = -1
    expected = layers.reference(layer, x, index, weights, dtype)
    weights[1, 0] = torch.nan
    with choosing_experts():
        layers.assert_close(layer(x, index, weights), expected, layers.BOUND + torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=SLOW)], ids=label)
def test_a_layer_of_experts_in_two_launches(strict, dtype):
    check_a_layer(dtype)
    assert [config.name.partition("_nvfp4")[0] for config in strict.configs[-2:]] == ["chosen_gemv"] * 2


@pytest.mark.parametrize("edit", [drop("griddepcontrol.wait", -1), drop("bar.sync")], ids=["wait", "barrier"])
def test_planted_faults_are_caught(strict, edit):
    strict.edit = editing(edit, "mma.sync")
    with pytest.raises(Fault):
        check_a_layer()


@pytest.mark.parametrize(
    ("route", "format"),
    [("gemv", "mxfp4"), pytest.param("narrow, mma.sync", "mxfp8_e5m2", marks=SLOW)],
)
def test_float16_with_outliers(strict, route, format):
    with only_route(route):
        check_outliers("cpu", format, 3, 24, 160)


@SLOW
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_float16_with_outliers_in_the_wide_loop(hopper, format):
    """Under the grouped scheduler, since the interpreter lacks stream-K's flags."""
    with only_route("grouped wide", 288):
        check_grouped_outliers("cpu", format, [2, 5], 24, 160)
