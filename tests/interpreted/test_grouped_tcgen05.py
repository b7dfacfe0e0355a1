"""Ragged groups and the finishing epilogue on tcgen05, through `grouped_gemm`, `gemm` and a whole layer."""

import math
from unittest import mock

import pytest
import torch

from gemm_amax import Gated, gemm, grouped_gemm, quantize
from gemm_amax._routes import tcgen05
from gemm_amax_kernels.config.passes import RealignConfig
from gemm_amax_kernels.config.tcgen05 import Tcgen05Config
from tests.api.test_grouped import SENSELESS, operands, reference, run
from tests.interpreted.edits import drop, drop_wait, editing, replace
from tests.interpreted.test_grouped import GROUPS
from tests.nn import test_experts as layers
from tests.support import quantized
from tests.support.activations import ACTIVATIONS, GPT_OSS, activated
from tests.support.quantized import (
    assert_same_bits,
    check_result,
    check_within,
    label,
    normal,
    with_global_scales,
)
from tools.ptx_interpreter import Fault, Kind

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
NVFP4, MIXED, MXFP4 = ("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("mxfp4", "mxfp4")
NARROW, WIDE, PAIR = tcgen05.GROUPED_TILES


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def on(tile):
    return mock.patch.object(tcgen05, "choose_grouped_tile", return_value=tile)


@pytest.fixture
def gpu(blackwell):
    """With one cluster for all tiles. The test's last launch must be this kernel."""
    blackwell.sm_count = 1
    yield blackwell
    assert blackwell.configs[-1].mainloop == "tcgen05"
    assert blackwell.configs[-1].is_grouped


# Every pair of operands meets every tile.
@pytest.mark.parametrize(
    ("pair", "tile", "dtype"),
    [
        (NVFP4, NARROW, BF16),
        (MIXED, PAIR, F32),
        (NVFP4, WIDE, F16),
        slow(NVFP4, PAIR, torch.float8_e4m3fn),
        slow(MIXED, NARROW, torch.float8_e5m2),
        slow(("mxfp8_e5m2", "mxfp4"), WIDE, BF16),
        slow(MXFP4, NARROW, F32),
        slow(MXFP4, WIDE, torch.float8_e4m3fn),
        slow(MXFP4, PAIR, F16),
        slow(("mxfp8", "mxfp8_e5m2"), NARROW, F16),
        slow(("mxfp8_e5m2", "mxfp8"), WIDE, F32),
        slow(("mxfp8", "mxfp8"), PAIR, BF16),
    ],
    ids=label,
)
def test_operands_and_tiles(gpu, pair, tile, dtype):
    """Groups and experts start inside atoms, and the ring wraps from tile to tile."""
    sizes, n = [3, 0, tile[0] + 1, 1], 160
    a, b, ends = operands(sizes, "cpu", pair, n, k=320, unused=2)
    terms = {
        "bias": normal(len(sizes), n).to(dtype if dtype.itemsize > 1 else F32),
        "alpha": normal(n, seed=2),
    }
    with on(tile):
        check_result(run(a, b, ends, dtype, **terms), reference(a, b, ends, **terms), dtype)
    assert (gpu.configs[-1].tile_m, gpu.configs[-1].tile_n) == tile
    assert gpu.traces[-1].most_phases >= 2


@pytest.mark.parametrize("name", GROUPS)
def test_shapes_of_groups(gpu, name):
    gpu.sm_count = 3
    a, b, ends = operands(GROUPS[name], "cpu", NVFP4, n=32, k=64, unused=1)
    with on(NARROW):
        check_result(run(a, b, ends), reference(a, b, ends), F32)


@pytest.mark.parametrize("given", SENSELESS, ids=str)
def test_senseless_ends_are_clamped(gpu, given):
    a, b, _ = operands([10, 0, 0], "cpu", NVFP4, n=32, k=64)
    check_result(run(a, b, given), reference(a, b, SENSELESS[given]), F32)


@pytest.mark.slow
def test_more_tiles_than_one_band_on_sm103(gpu):
    gpu.arch, gpu.sm_count = "sm_103a", 5
    a, b, ends = operands([1] * 19, "cpu", NVFP4, n=160, k=64)
    with on(NARROW):
        check_result(run(a, b, ends), reference(a, b, ends), F32)


@pytest.mark.parametrize(("a_scales", "b_scales"), [((), (3, 1, 1)), ((6, 1), (3, 32, 1))], ids=str)
def test_global_scales(gpu, a_scales, b_scales):
    a, b, ends = operands([3, 0, 2], "cpu", NVFP4, n=32, k=64, unused=1)
    a, b = with_global_scales(a, a_scales), with_global_scales(b, b_scales, seed=1)
    check_result(run(a, b, ends, alpha=0.3), reference(a, b, ends, alpha=0.3), F32)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(gpu, activation):
    a, b, ends = operands([3], "cpu", NVFP4, n=64, k=64, unused=1)
    bias = 4 * normal(1, 64)
    result = run(a, b, ends, bias=bias, activation=activation)
    check_within(1e-6, result, activated(reference(a, b, ends, bias), activation))
    assert not result[0][3:].any()


@pytest.mark.parametrize(("pair", "tile"), [(NVFP4, WIDE), (MIXED, PAIR)], ids=label)
def test_a_gate_over_accumulators_that_overlap(gpu, pair, tile):
    """They share 64 and 32 columns, and a gate reads 64 at a time."""
    a, b, ends = operands([2, 1], "cpu", pair, n=320, k=128)
    with on(tile):
        check_within(1e-6, run(a, b, ends, activation=GPT_OSS), activated(reference(a, b, ends), GPT_OSS))


@pytest.mark.parametrize("activation", [None, Gated()], ids=str)
@pytest.mark.parametrize("format", quantized.ALL_FORMATS)
def test_a_block_scaled_output_is_the_float32_one_quantized(gpu, format, activation):
    a, b, ends = operands([2, 3], "cpu", NVFP4, n=192, k=64, unused=1)
    options = {"bias": quantized.varied(2, 192, dtype=F32), "activation": activation}
    if format != "nvfp4":
        options["bias"][0, 40], options["bias"][1, 131] = math.nan, math.inf
    wide, amax = run(a, b, ends, **options)
    bound = amax / 2 if format == "nvfp4" else None
    expected = quantize(wide, format, amax=bound)
    c, again = run(a, b, ends, **options, out_format=format, out_amax=bound)
    assert_same_bits(again, amax)
    assert_same_bits(
        (c._elements, c._blocked_scales, c), (expected._elements, expected._blocked_scales, expected)
    )


def test_gemm_with_a_gate_is_one_group_whose_scales_stay_in_place(gpu):
    a, b = quantized.exact_operands(131, 64, 64, NVFP4, "cpu")
    options = {"bias": normal(64), "activation": GPT_OSS}
    wide = gemm(a.tensor(), b.tensor(), **options, out_dtype=F32)
    check_within(1e-6, wide, activated(quantized.product(a, b, options["bias"]), GPT_OSS))
    quantized.quantize(wide[0], "mxfp8").check(gemm(a.tensor(), b.tensor(), **options, out_format="mxfp8")[0])
    assert RealignConfig() not in gpu.configs


def test_nan_in_unused_rows_and_in_an_idle_neighbour_reaches_nothing(gpu):
    x, w, bias = (normal(*shape).bfloat16() for shape in [(7, 128), (4, 32, 128), (4, 32)])
    offs = torch.tensor([0, 2, 5, 5], dtype=torch.int32)
    clean = grouped_gemm(quantize(x, "mxfp8"), quantize(w, "mxfp4"), offs, bias=bias)
    x[5:] = w[0] = w[3] = bias[0] = bias[3] = math.nan
    assert_same_bits(grouped_gemm(quantize(x, "mxfp8"), quantize(w, "mxfp4"), offs, bias=bias), clean)


def test_the_weights_of_idle_experts_are_not_loaded(gpu):
    def loads(sizes):
        with on(NARROW):
            run(*operands(sizes, "cpu", NVFP4, n=128, k=64))
        return gpu.traces[-1].count("cp.async.bulk.tensor")

    assert loads([0, 2, 0, 0]) == loads([2]) == loads([1, 1]) // 2


@pytest.mark.parametrize(("pair", "n", "k"), [(NVFP4, 40, 64), (NVFP4, 32, 96), (MIXED, 32, 160)], ids=label)
def test_other_sizes_go_to_the_portable_kernel(blackwell, pair, n, k):
    a, b, ends = operands([2, 1], "cpu", pair, n, k)
    check_result(run(a, b, ends), reference(a, b, ends), F32)
    assert "tcgen05" not in blackwell.configs[-1].name


@pytest.mark.parametrize(("format", "activations"), [("mxfp4", "mxfp8"), slow("nvfp4", "nvfp4")])
def test_a_layer(blackwell, format, activations):
    layer = layers.make(format, experts=3, activations=activations, hidden=128, inner=192)
    call = layers.routed("cpu", 3, experts=3, hidden=128)
    blackwell.configs.clear()
    with torch.no_grad():
        layers.assert_close(layer(*call), layers.reference(layer, *call))
    names = [config.name.split("_")[0] for config in blackwell.configs]
    inner = [*["grouped"] * 3, *["quantize"] * (activations == "nvfp4"), *["grouped"] * 3]
    assert names == ["routing", "quantize", *inner, "routing"]
    assert sum(isinstance(config, Tcgen05Config) for config in blackwell.configs) == 2


RACE = {Kind.RACE, Kind.UNWRITTEN}
FAULTS = {
    "no wait for the table": (editing(drop("griddepcontrol.wait")), RACE),
    "no wait for the table before realigning": (editing(drop("griddepcontrol.wait"), "realign"), RACE),
    "no wait for a full accumulator": (editing(drop_wait("tcgen05.ld")), RACE),
    "no wait for an empty accumulator": (editing(drop_wait("tcgen05.cp", skip=1)), {*RACE, Kind.DEADLOCK}),
    "no barriers around the table of terms": (editing(replace(r"bar\.sync\s+1, 128;", "")), RACE),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught(blackwell, name):
    (blackwell.edit, kinds), blackwell.sm_count = FAULTS[name], 1
    with on(WIDE), pytest.raises(Fault) as caught:
        run(*operands([1, 2], "cpu", NVFP4, n=256, k=64), bias=normal(2, 256))
    assert caught.value.kind in kinds, caught.value


def test_scales_that_are_not_realigned_give_a_wrong_c(blackwell):
    """Every tile takes those of the first rows."""
    first_line = r"(ld\.global\.v4\.b32 \{%r\d+, (%r\d+),[^;]*;)"
    blackwell.edit = editing(replace(first_line, r"\1 mov.b32 \2, 0;"), "realign")
    a, b, ends = operands([1, 2], "cpu", NVFP4, n=32, k=64)
    with pytest.raises(AssertionError, match="differ"):
        check_result(run(a, b, ends), reference(a, b, ends), F32)
