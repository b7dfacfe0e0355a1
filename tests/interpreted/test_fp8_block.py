"""The kernels for "fp8_block", as they are compiled for Blackwell and for Hopper."""

import pytest
import torch

from gemm_amax import Gated, quantize
from gemm_amax_kernels.config.gemm import GemmConfig
from tests.support import both_ways, fp8_block
from tests.support.calls import on_the_scaled_kernel, only_route
from tests.support.cases import assert_identical
from tests.support.fp8_block import FORMAT, check_product, check_the_range_of_scales, operand, tokens, values
from tests.support.quantized import label, normal, varied

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
BF16, F16, SLOW = torch.bfloat16, torch.float16, pytest.mark.slow


def main_loops(gpu):
    return {config.mainloop for config in gpu.configs if isinstance(config, GemmConfig)}


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    ("m", "kind", "loops"),
    [(2, BF16, {"gemv"}), (40, FORMAT, {"narrow"}), pytest.param(40, F16, {"narrow"}, marks=SLOW)],
    ids=label,
)
def test_on_blackwell(blackwell, m, kind, loops, precision):
    a, b = tokens((m, 300), kind, "cpu"), operand((136, 300), "cpu")
    check_product(a, b, precision=precision, bias=normal(136))
    assert main_loops(blackwell) == loops


@pytest.mark.parametrize("kind", [BF16, FORMAT], ids=label)
def test_many_rows_on_blackwell(blackwell, cublas, kind):
    check_product(tokens((130, 160), kind, "cpu"), operand((24, 160), "cpu"))
    assert "dequantize_fp8_block_to_f32" in {config.name for config in blackwell.configs}


@pytest.mark.parametrize("kind", [FORMAT, pytest.param(BF16, marks=SLOW)], ids=label)
def test_experts_on_blackwell(blackwell, kind):
    blackwell.sm_count = 1
    a, b = tokens((70, 260), kind, "cpu"), operand((3, 72, 260), "cpu")
    check_product(a, b, [3, 3, 68], precision="fast", bias=normal(3, 72), activation=Gated())
    assert main_loops(blackwell) == {"narrow"}


@pytest.mark.parametrize("rows_per_scale", [1, 128])
def test_quantize_and_dequantize_on_blackwell(blackwell, rows_per_scale):
    q = quantize(x := varied(132, 168), FORMAT, rows_per_scale=rows_per_scale)
    assert_identical(q.scales.double(), fp8_block.quantize(x, rows_per_scale)[1])
    assert_identical(q.dequantize(), values(q).float())
    assert len(blackwell.configs) == 2


@SLOW
def test_the_range_of_scales_on_hopper(hopper):
    with only_route("narrow", 32):
        check_the_range_of_scales(35, FORMAT, "cpu")


@pytest.mark.parametrize("format", both_ways.FORMATS[:2])
def test_both_ways_on_blackwell(blackwell, format):
    both_ways.check_both_ways(varied(131, 168).bfloat16(), format)
    assert blackwell.configs[-1].name.endswith("both_ways")


@pytest.mark.parametrize(("cluster", "way"), [((1, 1), -1), pytest.param((2, 1), 1, marks=SLOW)], ids=label)
def test_hopper_shares_out_k_and_clears_amax_in_one_launch(hopper, cluster, way):
    with on_the_scaled_kernel(64, cluster, way):
        check_product(tokens((20, 520), FORMAT, "cpu"), operand((40, 520), "cpu", 128), precision="fast")
    (trace,) = hopper.traces
    assert trace.count("st.release")


@SLOW
def test_the_edges_of_groups_on_hopper(hopper):
    a, b = tokens((45, 260), FORMAT, "cpu"), operand((3, 72, 260), "cpu", 128)
    with only_route("grouped scaled", 128, 2):
        check_product(a, b, [3, 3, 40], precision="fast", out_dtype=BF16)
