"""The kernel for SM120's block-scaled tensor cores, through the public API, with no rule relaxed."""

import dataclasses
import math

import pytest
import torch

from gemm_amax import Gated, GemmAmaxSm100, capabilities, gemm, grouped_gemm, quantize
from gemm_amax._routes import all_kernels
from gemm_amax.nn import BlockScaledLinear
from tests.interpreted import harness
from tests.interpreted.edits import drop, drop_wait, editing, replace
from tests.support import quantized
from tests.support import sm120 as checks
from tests.support.activations import ACTIVATIONS, GPT_OSS, activated
from tests.support.calls import run
from tests.support.cases import Case, support_table
from tests.support.oracle import E4M3, E5M2
from tests.support.quantized import assert_same_bits, check_result, check_within, label, normal
from tests.support.sm120 import BF16, F16, F32, GROUPED_CASES, MIXED, MXFP4, NVFP4, OPERATOR_CASES
from tools.fingerprint.cubin import Cubin
from tools.ptx_interpreter import Fault, Kind, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
SLOW = pytest.mark.slow
MMA = "block_scale"


def first_quick(count, values):
    return [
        pytest.param(*each if isinstance(each, tuple) else [each], marks=[SLOW] * (index >= count))
        for index, each in enumerate(values)
    ]


def alone(stand_in):
    """One SM takes all tiles, and this kernel all products."""
    stand_in.sm_count, stand_in.relaxed = 1, Relaxed.NOTHING
    with checks.forced(stand_in.arch) as offered:
        yield stand_in
    assert offered


@pytest.fixture
def gpu(sm120):
    yield from alone(sm120)


@pytest.fixture
def emulating(hopper):
    yield from alone(hopper)
    assert any(getattr(config, "emulates", False) for config in hopper.configs)
    assert max(trace.launch.shared_bytes for trace in hopper.traces) <= harness.SHARED_BYTES["sm_12"]


@pytest.mark.parametrize("case", first_quick(2, OPERATOR_CASES), ids=str)
def test_the_operator(gpu, case):
    checks.check_operator(case, "cpu")
    assert gpu.traces[-1].count("block_scale")
    assert gpu.traces[-1].most_phases >= 2


@SLOW
@pytest.mark.parametrize(
    "case", [each for each in support_table(m=16, n=32, k=96) if each.majors == "kk"], ids=str
)
def test_every_format_with_every_output(gpu, case):
    checks.check_operator(case, "cpu")


@SLOW
def test_blocks_of_16_with_a_compiler_that_lacks_them(gpu, older_compiler):
    checks.check_operator(OPERATOR_CASES[3], "cpu")
    assert gpu.traces[-1].count("scale_vec::2X") == gpu.traces[-1].count("block_scale") > 0


@pytest.mark.parametrize(
    ("pair", "m", "n", "k", "dtype", "batch"),
    first_quick(
        1,
        [
            (MIXED, 21, 133, 290, BF16, ()),
            (("mxfp8_e5m2", "mxfp4"), 130, 7, 32, E4M3, (2,)),
            (NVFP4, 1, 1, 2, F32, ()),
            (NVFP4, 9, 21, 720, E5M2, (3,)),
            (MXFP4, 140, 140, 70, F16, ()),
            (("mxfp8", "mxfp8_e5m2"), 3, 259, 75, F32, ()),
        ],
    ),
    ids=label,
)
def test_gemm(gpu, pair, m, n, k, dtype, batch):
    checks.check_gemm(pair, m, n, k, "cpu", dtype, batch)


@SLOW
def test_more_tiles_than_one_band_on_sm121(sm120):
    sm120.arch, sm120.sm_count = "sm_121a", 5
    checks.check_gemm(NVFP4, 17 * 128 + 1, 8, 32, "cpu")
    assert sm120.configs[-1].name == "sm120_nvfp4"


@pytest.mark.parametrize(("pair", "dtype"), first_quick(1, GROUPED_CASES), ids=label)
def test_groups(gpu, pair, dtype):
    checks.check_groups(pair, dtype, "cpu")


@SLOW
@pytest.mark.parametrize(
    ("ends", "rows", "n"),
    [([0, 0], 5, 4), ([127, 130, 290], 290, 128), ([120, 160], 160, 136), (list(range(1, 20)), 19, 12)],
    ids=str,
)
def test_shapes_of_groups(gpu, ends, rows, n):
    """In bfloat16, TMA stores some warps' rows, and the threads the others."""
    gpu.sm_count = 2
    call, expected = checks.grouped(MXFP4, ends, rows, n, 64, "cpu")
    check_result(call(), expected)


@SLOW
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(gpu, activation):
    call, expected = checks.grouped(NVFP4, [18], 19, 64, 64, "cpu")
    check_within(1e-6, call(activation=activation, out_dtype=F32), activated(expected, activation))


@SLOW
@pytest.mark.parametrize("activation", [None, Gated()], ids=str)
@pytest.mark.parametrize("format", quantized.ALL_FORMATS)
def test_a_block_scaled_output_is_the_float32_one_quantized(gpu, format, activation):
    checks.check_quantized_output(MIXED if activation else NVFP4, format, activation, "cpu")


@SLOW
def test_gemm_with_a_gate_is_one_group(gpu):
    a, b = quantized.exact_operands(131, 64, 64, NVFP4, "cpu")
    result = gemm(a.tensor(), b.tensor(), activation=GPT_OSS)
    check_within(1e-6, result, activated(quantized.product(a, b), GPT_OSS), BF16)
    assert gpu.configs[-1].name == "grouped_sm120_nvfp4"


@SLOW
def test_nan_in_unused_rows_and_in_an_idle_neighbour_reaches_nothing(gpu):
    x, w, bias = (normal(*shape).bfloat16() for shape in [(7, 96), (4, 32, 96), (4, 32)])
    offs = torch.tensor([0, 2, 5, 5], dtype=torch.int32)
    clean = grouped_gemm(quantize(x, "mxfp8"), quantize(w, "mxfp4"), offs, bias=bias)
    x[5:] = w[0] = w[3] = bias[0] = bias[3] = math.nan
    assert_same_bits(grouped_gemm(quantize(x, "mxfp8"), quantize(w, "mxfp4"), offs, bias=bias), clean)


def products(gpu):
    return [config.name for config in gpu.configs if hasattr(config, "mainloop")]


@pytest.mark.parametrize(
    ("format", "activations"), first_quick(1, [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("mxfp8", "mxfp8")])
)
def test_a_layer_of_experts_takes_it_unasked(sm120, format, activations):
    sm120.relaxed = Relaxed.NOTHING
    checks.check_experts(format, activations, 50, "cpu")
    assert [name.startswith("grouped_sm120") for name in products(sm120)] == [True, True]


@SLOW
@pytest.mark.parametrize(("format", "activations"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")])
def test_a_linear_layer_takes_it_unasked(sm120, format, activations):
    x, weight = quantized.varied(130, 96), quantized.exact_operand((24, 96), format, "cpu")
    y = BlockScaledLinear(weight.tensor(), activations=activations)(x)
    expected = quantized.product(quantized.quantize_rows(x, activations), weight)
    assert (y - expected).norm() <= 2.0**-8 * expected.norm()
    assert [name.startswith("sm120") for name in products(sm120)] == [True]


def test_sm120_is_native_and_is_no_sm100(sm120):
    found = capabilities("cpu")
    assert found.backend == "sm120"
    assert found.formats == dict.fromkeys(quantized.ALL_FORMATS, "native") | {"fp8_block": "decoded"}
    with pytest.raises(RuntimeError, match="GemmAmaxSm100 runs on sm_100 or sm_103"):
        run(Case().build("cpu"), GemmAmaxSm100)


@SLOW
@pytest.mark.parametrize("case", OPERATOR_CASES, ids=str)
def test_the_operator_on_hopper(emulating, case):
    checks.check_operator(case, "cpu")


@SLOW
def test_mxfp8_by_mxfp4_on_hopper(emulating):
    checks.check_gemm(("mxfp8_e5m2", "mxfp4"), 21, 133, 290, "cpu")


@SLOW
@pytest.mark.parametrize(("pair", "dtype"), GROUPED_CASES, ids=label)
def test_groups_on_hopper(emulating, pair, dtype):
    checks.check_groups(pair, dtype, "cpu", k=96)


@SLOW
def test_a_layer_of_experts_on_hopper(emulating):
    checks.check_experts("mxfp4", "mxfp8", 5, "cpu")


@SLOW
@pytest.mark.parametrize(
    "config", [each for each in all_kernels("sm_120a") if "sm120" in each.name], ids=lambda each: each.name
)
def test_the_form_for_hopper_spills_nothing(config, tmp_path):
    from api_base import compiler

    cubin = compiler.trace(dataclasses.replace(config, emulates=True), "sm_90a", tmp_path).cubin
    assert Cubin(cubin.read_bytes()).facts()["spilled_bytes"] == 0


def one_matrix():
    checks.check_operator(Case(20, 136, 288, 1, "nvfp4"), "cpu")


def two_groups():
    call, expected = checks.grouped(NVFP4, [120, 140], 140, 32, 32, "cpu")
    check_result(call(out_dtype=F32), expected, F32)


def mixed():
    checks.check_gemm(("mxfp8_e5m2", "mxfp4"), 9, 8, 128, "cpu")


RACE = {Kind.RACE, Kind.UNWRITTEN}
REPORTED = {
    "no wait for a full stage": (one_matrix, drop_wait("ldmatrix"), RACE),
    "no wait for an empty stage": (one_matrix, drop_wait("expect_tx"), {Kind.RACE, Kind.ILLEGAL}),
    "no release": (one_matrix, drop("mbarrier.arrive.shared"), {Kind.DEADLOCK}),
    "a release by one warp in eight": (one_matrix, replace(r"(mbarrier\.init[^;]*), 8;", r"\1, 1;"), RACE),
    "no barrier after the set-up": (one_matrix, drop("bar.sync", 0), RACE),
    "no wait for a staging buffer": (one_matrix, replace(r"(wait_group\.read\s+)1;", r"\g<1>2;"), RACE),
    "no wait for the table": (two_groups, drop("griddepcontrol.wait"), RACE),
    "a byte selector inside four scales": (one_matrix, replace(r"\{0, 0\},", "{2, 0},"), {Kind.ILLEGAL}),
    "fp4 in the low bits of its byte": (mixed, replace(str(0x3C3C3C3C), str(0x0F0F0F0F)), {Kind.ILLEGAL}),
}
WRONG = {
    "B's scales from another lane": (one_matrix, replace(r"\{0, 1\};", "{0, 2};")),
    "A's scales from another block": (mixed, replace(r"\{1, 0\},", "{0, 0},")),
    "scale padding that is kept": (
        one_matrix,
        replace(r"(mov\.b32\s+(%r\d+), -1;\s+shr\.u32\s+%r\d+, \2), %r\d+;", r"\1, 0;"),
    ),
    "fp8 out of the order of fp4": (mixed, replace(f"{0x6420}|0x6420", str(0x3210))),
    "the other flavour of fp8": (mixed, replace(r"f32\.e5m2\.e2m1", "f32.e4m3.e2m1")),
    "a group's scales from one strip": (two_groups, replace(r"(setp\.gt\.[su]32[^;]*), 127;", r"\1, 255;")),
}


@SLOW
@pytest.mark.parametrize("name", REPORTED)
def test_planted_faults_are_reported(gpu, name):
    call, edit, kinds = REPORTED[name]
    gpu.edit = editing(edit, MMA)
    with pytest.raises(Fault) as caught:
        call()
    assert caught.value.kind in kinds, caught.value


@pytest.mark.parametrize("name", WRONG)
def test_planted_faults_give_a_wrong_c(gpu, name):
    call, edit = WRONG[name]
    gpu.edit = editing(edit, MMA)
    with pytest.raises(AssertionError, match="differ"):
        call()
