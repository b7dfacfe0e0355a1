"""The ragged kernel, through `grouped_gemm` and a whole layer."""

import itertools
import math
import re

import pytest
import torch

from gemm_amax import Gated, gemm, grouped_gemm, quantize
from gemm_amax_kernels.config.gemm import GemmConfig
from tests.api.test_grouped import SENSELESS, check_a_large_scale_in_each_block, operands, reference, run
from tests.interpreted.edits import editing, replace
from tests.nn import test_experts as layers
from tests.support import quantized
from tests.support.activations import ACTIVATIONS, GPT_OSS, activated
from tests.support.calls import only_route
from tests.support.cases import assert_identical
from tests.support.quantized import (
    assert_same_bits,
    check_result,
    check_within,
    label,
    normal,
    with_global_scales,
)
from tools.ptx_interpreter import Fault, Kind, Relaxed

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SLOW = pytest.mark.slow


def kernels(gpu):
    return [config for config in gpu.configs if isinstance(config, GemmConfig) and config.is_grouped]


def check_terms(gpu, sizes, pair, tile, dtype, route="grouped narrow", n=72, k=160):
    """Each CTA gets several tiles, and most experts start inside a tile."""
    gpu.sm_count = 1
    a, b, ends = operands(sizes, "cpu", pair, n, k, unused=2)
    terms = {
        "bias": normal(len(sizes), n).to(dtype if dtype.itemsize > 1 else F32),
        "alpha": normal(n, seed=2),
    }
    with only_route(route, tile):
        result = run(a, b, ends, dtype, **terms, precision="fast")
    check_result(result, reference(a, b, ends, **terms), dtype)
    assert [config.tile_tokens for config in kernels(gpu)] == [tile]


@pytest.mark.parametrize(
    ("pair", "tile", "dtype"),
    [
        ((BF16, "nvfp4"), 8, BF16),
        ((F16, "mxfp8"), 8, F16),
        pytest.param(("mxfp8", "mxfp4"), 32, F32, marks=SLOW),
        pytest.param(("nvfp4", "nvfp4"), 64, torch.float8_e4m3fn, marks=SLOW),
        pytest.param(("mxfp8_e5m2", "mxfp8_e5m2"), 48, torch.float8_e5m2, marks=SLOW),
        pytest.param((F16, "mxfp4"), 64, BF16, marks=SLOW),
    ],
    ids=label,
)
def test_on_hopper(hopper, pair, tile, dtype):
    check_terms(hopper, [3, 0, tile + 1, 1], pair, tile, dtype)


@pytest.mark.parametrize(
    ("pair", "tile", "dtype", "route"),
    [
        pytest.param((BF16, "nvfp4"), 288, BF16, "grouped wide", marks=SLOW),
        pytest.param(("nvfp4", "nvfp4"), 288, F16, "grouped wide", marks=SLOW),
        pytest.param((BF16, "mxfp8"), 288, F32, "grouped wide", marks=SLOW),
        pytest.param(("mxfp8", "mxfp8"), 288, BF16, "grouped wide fast", marks=SLOW),
    ],
    ids=label,
)
def test_the_wide_main_loops(hopper, pair, tile, dtype, route):
    """These scales are so close that folding loses nothing, and the interpreter's FP8 sums keep all bits."""
    check_terms(hopper, [3, 0, tile + 3 * tile // 5], pair, tile, dtype, route, n=136)


@pytest.mark.parametrize(
    ("route", "pair"),
    [
        ("grouped narrow fast", ("mxfp8", "mxfp4")),
        pytest.param("grouped narrow fast paired", ("mxfp8", "mxfp8"), marks=SLOW),
    ],
    ids=["single", "paired"],
)
def test_the_narrow_fast_loop_in_every_width(hopper, route, pair):
    check_terms(hopper, [17, 0, 32, 33, 48, 49, 65], pair, 64, BF16, route, n=8, k=288)


def test_the_narrow_fast_loop_on_rows_of_whole_fetches(hopper):
    """They are read in plain order, and a narrow tile's with another policy for L2."""
    route = "grouped narrow fast"
    check_terms(hopper, [24, 25, 65], ("mxfp8", "mxfp4"), 64, BF16, route, n=8, k=768)


@SLOW
def test_the_wide_fast_loop_in_every_width(hopper):
    route = "grouped wide fast"
    sizes = [1, 97, 145, 193, 209, 225, 241, 257, 273]
    check_terms(hopper, sizes, ("mxfp8", "mxfp4"), 288, BF16, route, n=8, k=160)


@pytest.mark.parametrize(("tile", "format"), [(288, "mxfp4"), pytest.param(64, "mxfp8", marks=SLOW)])
def test_folding_finds_a_weights_largest_scale_wherever_it_lies(hopper, tile, format):
    """Ten steps take the first scout twice round its loop."""
    check_a_large_scale_in_each_block("cpu", tile, format, n=64, k=1280)


@SLOW
@pytest.mark.parametrize("activation", [None, GPT_OSS], ids=str)
def test_a_wide_tiles_boxes_stop_at_the_end_of_its_group(hopper, activation):
    """Another CTA has the next group, so a box that ran on would be a race."""
    hopper.sm_count = 2
    a, b, ends = operands([97, 200, 1], "cpu", n=64, k=32)
    with only_route("grouped wide", 288):
        wide, amax = run(a, b, ends, activation=activation)
        assert_same_bits(run(a, b, ends, BF16, activation=activation), (wide.bfloat16(), amax))
    check_within(1e-6, (wide, amax), activated(reference(a, b, ends), activation))


@pytest.mark.parametrize(("experts", "claims"), [(2, 0), (7, 7)])
def test_in_place_the_ctas_claim_their_tiles_unless_the_waves_are_few(hopper, experts, claims):
    """Each claim but a CTA's last gets a tile, and its first tile takes none."""
    hopper.sm_count = 2
    a, b, ends = operands([1] * experts, "cpu", (BF16, "mxfp4"), n=128, k=32)
    with only_route("grouped narrow in place paired", 8):
        check_result(run(a, b, ends), reference(a, b, ends), F32)
    assert hopper.traces[-1].count("atom") == claims


def test_two_consumer_groups_share_the_steps_of_each_tile(hopper):
    """With three steps, they take turns at starting a tile."""
    check_terms(hopper, [3, 0, 9], (BF16, "mxfp4"), 8, BF16, "grouped narrow paired", k=352)


GROUPS = {
    "all in the first": [17, 0, 0],
    "all in the last": [0, 0, 17],
    "no rows in any": [0, 0],
    "512 experts": [e in (0, 16, 17, 300, 511) for e in range(512)],
    "a lane for each expert, and one for the unused rows": [e % 15 == 0 for e in range(31)],
    "two experts to a lane": [e % 15 == 1 for e in range(32)],
}


@pytest.mark.parametrize("name", GROUPS)
def test_shapes_of_groups(hopper, name):
    a, b, ends = operands(GROUPS[name], "cpu", n=8, k=32, unused=1)
    with only_route("grouped narrow", 8):
        check_result(run(a, b, ends), reference(a, b, ends), F32)


@pytest.mark.parametrize("given", SENSELESS, ids=str)
def test_senseless_ends_are_clamped(hopper, given):
    a, b, _ = operands([10, 0, 0], "cpu", n=8, k=32)
    with only_route("grouped narrow", 8):
        check_result(run(a, b, given), reference(a, b, SENSELESS[given]), F32)


def test_the_ring_wraps_from_tile_to_tile(hopper):
    hopper.sm_count = 1
    a, b, ends = operands([1, 2], "cpu", (BF16, "mxfp8"), n=192, k=544)
    check_result(run(a, b, ends), reference(a, b, ends), F32)
    assert hopper.traces[-1].most_phases >= 2


@pytest.mark.parametrize(
    ("a_scales", "b_scales"), [((), (3, 1, 1)), ((6, 1), (3, 40, 1)), ((), (40, 1))], ids=str
)
def test_global_scales(hopper, a_scales, b_scales):
    a, b, ends = operands([3, 0, 2], "cpu", ("nvfp4", "nvfp4"), k=32, unused=1)
    a, b = with_global_scales(a, a_scales), with_global_scales(b, b_scales, seed=1)
    check_result(run(a, b, ends, alpha=0.3), reference(a, b, ends, alpha=0.3), F32)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(hopper, activation):
    a, b, ends = operands([3], "cpu", n=128, k=32, unused=1)
    bias = 4 * normal(1, 128)
    result = run(a, b, ends, bias=bias, activation=activation)
    check_within(1e-6, result, activated(reference(a, b, ends, bias), activation))
    assert not result[0][3:].any()


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", Gated(limit=7.0), Gated()], ids=str)
def test_activations_of_nan_and_extreme_values_are_torchs(hopper, activation):
    from gemm_amax._api.activation import activate

    values = [math.nan, math.inf, -math.inf, 1e30, -1e30, 200.0, -200.0, 0.0]
    bias = torch.tensor(list(itertools.product(values, repeat=2))).view(1, -1)
    zeros, offs = torch.zeros(1, 32, dtype=BF16), torch.ones(1, dtype=torch.int32)
    weight = operands([1], "cpu", n=128, k=32)[1].tensor()
    c, amax = grouped_gemm(zeros, weight, offs, bias=bias, activation=activation, out_dtype=F32)
    is_finite = bias.isfinite() if isinstance(activation, str) else slice(None)  # torch's gelu(∞) varies
    torch.testing.assert_close(c[is_finite], activate(bias, activation)[is_finite], equal_nan=True)
    assert c[0, 0].isnan()
    assert amax.isnan()


def test_a_gate_with_no_offset_keeps_the_sign_of_a_zero(hopper):
    """The sums are 0, times a negative alpha, plus the bias."""
    zeros, offs = torch.zeros(1, 32, dtype=BF16), torch.ones(1, dtype=torch.int32)
    weight, bias = quantize(torch.ones(1, 8, 32), "mxfp4"), torch.tensor([[1.0, -0.0] * 4])
    c, _ = grouped_gemm(zeros, weight, offs, bias=bias, alpha=-1.0, activation=Gated())
    assert (c == 0).all()
    assert c.signbit().all()


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn], ids=label)
def test_a_gate_is_rounded_as_its_float32_result(hopper, dtype):
    a, b, ends = operands([2, 1], "cpu", n=72, k=32)
    wide, amax = run(a, b, ends, activation=GPT_OSS)
    assert_same_bits(run(a, b, ends, dtype, activation=GPT_OSS), (wide.to(dtype), amax))


@pytest.mark.parametrize("activation", [None, Gated()], ids=str)
@pytest.mark.parametrize("format", quantized.ALL_FORMATS)
def test_a_block_scaled_output_is_the_float32_one_quantized(hopper, format, activation):
    a, b, ends = operands([2, 3], "cpu", n=192, k=32, unused=1)
    options = {"bias": quantized.varied(2, 192, dtype=F32), "activation": activation}
    if format != "nvfp4":
        options["bias"][0, 40], options["bias"][1, 131] = math.nan, math.inf
    wide, amax = run(a, b, ends, **options)
    bound = amax / 2 if format == "nvfp4" else None
    c, again = run(a, b, ends, **options, out_format=format, out_amax=bound)
    assert hopper.configs[-1] in kernels(hopper)
    assert_same_bits(again, amax)
    expected = quantize(wide, format, amax=bound)
    assert_same_bits(
        (c._elements, c._blocked_scales, c), (expected._elements, expected._blocked_scales, expected)
    )


@pytest.mark.parametrize(
    ("kind", "tile"), [(F16, 16), ("nvfp4", 8), pytest.param(BF16, 32, marks=SLOW)], ids=label
)
def test_gemm_with_a_gate_is_one_group(hopper, kind, tile):
    a = quantized.exact_operand((3, tile // 2 - 1, 32), kind, "cpu")
    a = with_global_scales(a, (3, 1, 1)) if kind == "nvfp4" else a
    b, bias = quantized.exact_operand((64, 32), "nvfp4", "cpu", seed=1), normal(64)
    arguments, options = (quantized.as_argument(a), b.tensor()), {"bias": bias, "activation": GPT_OSS}
    with only_route("grouped narrow", tile):
        wide = gemm(*arguments, **options, out_dtype=F32)
        quantized.quantize(wide[0], "mxfp8").check(gemm(*arguments, **options, out_format="mxfp8")[0])
    check_within(1e-6, wide, activated(quantized.product(a, b, bias), GPT_OSS))
    assert len(kernels(hopper)) == 2


def test_nan_in_unused_rows_and_in_an_idle_neighbour_reaches_nothing(hopper):
    x, w, bias = (normal(*shape).bfloat16() for shape in [(7, 32), (4, 16, 32), (4, 16)])
    offs = torch.tensor([0, 2, 5, 5], dtype=torch.int32)
    clean = grouped_gemm(x, quantize(w, "mxfp8"), offs, bias=bias)
    x[5:] = w[0] = w[3] = bias[0] = bias[3] = math.nan
    assert_same_bits(grouped_gemm(x, quantize(w, "mxfp8"), offs, bias=bias), clean)


def test_the_weights_of_idle_experts_are_not_loaded(hopper):
    def loads(sizes):
        run(*operands(sizes, "cpu", n=128, k=32))
        return hopper.traces[-1].count("cp.async.bulk.tensor")

    assert loads([0, 2, 0, 0]) == loads([2]) == loads([1, 1]) // 2


@pytest.mark.parametrize("n", [1, 6])
def test_a_width_that_is_no_multiple_of_four_is_padded(hopper, n):
    a, b, ends = operands([2, 1], "cpu", n=n, k=128, unused=1)
    b, terms = with_global_scales(b, (2, n, 1)), {"bias": normal(2, n), "alpha": normal(n, seed=1)}
    check_result(run(a, b, ends, **terms), reference(a, b, ends, **terms), F32)
    assert len(kernels(hopper)) == 1


def test_a_gate_whose_result_the_kernel_cannot_store_is_a_pass(hopper):
    a, b, ends = operands([2, 1], "cpu", n=12, k=32)
    check_within(1e-6, run(a, b, ends, activation=GPT_OSS), activated(reference(a, b, ends), GPT_OSS))
    assert len(kernels(hopper)) == 1


def test_with_no_k_each_group_gets_its_bias(hopper):
    bias, offs = normal(3, 8), torch.tensor([1, 1, 3], dtype=torch.int32)
    b = quantize(torch.zeros(3, 8, 0), "mxfp4")
    c, _ = grouped_gemm(torch.zeros(4, 0, dtype=BF16), b, offs, bias=bias, out_dtype=F32)
    assert_identical(c, torch.cat([bias[[0, 2, 2]], torch.zeros(1, 8)]))


def check_a_layer(gpu, format, activations):
    """It has more choices than the GEMV kernel takes."""
    layer, call = layers.make(format, experts=3, activations=activations), layers.routed("cpu", 33, experts=3)
    with torch.no_grad():
        layers.assert_close(layer(*call), layers.reference(layer, *call))
    assert len(kernels(gpu)) == 2


def test_a_warm_layer_keeps_its_plans(hopper):
    layers.check_the_chain("cpu", "nvfp4", BF16, 1, experts=2, hidden=32, inner=32)


def test_a_product_that_lets_the_next_start_before_it_has_waited_is_caught(hopper):
    """The second one would read the groups' ends while they are being written."""
    too_early = replace(r"griddepcontrol\.wait;", r"griddepcontrol.launch_dependents; \g<0>")
    hopper.edit = editing(too_early, "mma")
    with pytest.raises(Fault, match=r"before griddepcontrol\.wait"):
        layers.check_the_chain("cpu", "nvfp4", BF16, 1, experts=2, hidden=32, inner=32)


def test_a_layer_on_hopper(hopper):
    check_a_layer(hopper, "nvfp4", None)


@pytest.mark.parametrize(
    ("arch", "pair", "tile", "dtype"),
    [
        ("sm_120a", (BF16, "mxfp4"), 16, BF16),
        pytest.param("sm_103a", (F16, "mxfp8"), 8, F32, marks=SLOW),
        pytest.param("sm_121a", ("nvfp4", "nvfp4"), 8, F16, marks=SLOW),
        pytest.param("sm_100a", ("mxfp8", "mxfp8_e5m2"), 16, torch.float8_e4m3fn, marks=SLOW),
    ],
    ids=label,
)
def test_on_blackwell_it_needs_no_rule_relaxed(blackwell, arch, pair, tile, dtype):
    blackwell.arch, blackwell.relaxed = arch, Relaxed.NOTHING
    check_terms(blackwell, [3, 0, tile + 1, 1], pair, tile, dtype, "grouped narrow, mma.sync")


@pytest.mark.parametrize(
    ("pair", "dtype", "n"),
    [
        ((BF16, "nvfp4"), BF16, 200),
        pytest.param((BF16, "mxfp4"), F32, 392, marks=SLOW),
        pytest.param(("mxfp8", "mxfp8_e5m2"), F16, 72, marks=SLOW),
        pytest.param((BF16, "mxfp8"), BF16, 256, marks=SLOW),
    ],
    ids=label,
)
def test_two_tiles_of_weights_to_a_stage(blackwell, pair, dtype, n):
    blackwell.relaxed = Relaxed.NOTHING
    check_terms(blackwell, [3, 0, 128 + 33], pair, 128, dtype, "grouped stacked", n=n)


@SLOW
def test_two_tiles_of_weights_under_a_gate_as_the_pipeline_wraps(blackwell):
    blackwell.sm_count = 1
    a, b, ends = operands([97, 65], "cpu", (BF16, "mxfp4"), n=320, k=672, unused=1)
    with only_route("grouped stacked"):
        wide, amax = run(a, b, ends, activation=GPT_OSS)
        assert_same_bits(
            run(a, b, ends, activation=GPT_OSS, out_format="mxfp8"), (quantize(wide, "mxfp8"), amax)
        )
    check_within(1e-6, (wide, amax), activated(reference(a, b, ends), GPT_OSS))


def test_a_layer_on_blackwell(blackwell):
    check_a_layer(blackwell, "mxfp4", None)


def test_large_groups_of_plain_rows_take_one_kernel_on_blackwell(blackwell):
    a, b, ends = operands([290, 2], "cpu", k=64)
    check_result(run(a, b, ends), reference(a, b, ends), F32)
    assert len(kernels(blackwell)) == 1


# Each is a pattern in the PTX of one kernel, what takes its place, and what that must be found to be.
FAULTS = {
    "no barrier between writing sums and reading them": (r"bar\.sync\s+1, 256;", "", Kind.RACE),
    "no wait for the table": (r"griddepcontrol\.wait;", "", Kind.RACE),
    "no wait for a stage": (r"@!over bra retry;", "", (Kind.RACE, Kind.UNWRITTEN)),
    "no wait for the MMAs before a release": (r"(wgmma\.wait_group\S+\s+)1;", r"\g<1>3;", Kind.RACE),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught(hopper, fault):
    pattern, replacement, kinds = FAULTS[fault]
    hopper.sm_count, hopper.edit = (
        1,
        lambda ptx: re.sub(pattern, replacement, ptx) if "mbarrier" in ptx else ptx,
    )
    with only_route("grouped narrow", 16), pytest.raises(Fault) as caught:
        run(*operands([1, 2], "cpu", (BF16, "mxfp8"), n=192, k=544))
    assert caught.value.kind in (kinds if isinstance(kinds, tuple) else [kinds])
