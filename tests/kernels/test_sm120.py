"""The kernel for SM120's tensor cores on a GPU. Any but SM120 and SM121 emulates its MMA."""

import pytest
import torch

from gemm_amax import Gated, capabilities
from tests.support import quantized, sm120
from tests.support.cases import support_table
from tests.support.quantized import label
from tests.support.sm120 import GROUPED_CASES, MIXED, MXFP4, NVFP4, OPERATOR_CASES

pytestmark = pytest.mark.gpu
EVERY_OUTPUT = [each for each in support_table(m=144, n=160, k=352) if each.majors == "kk"]


@pytest.fixture(autouse=True)
def forced():
    with sm120.forced(capabilities().architecture) as offered:
        yield
    assert offered


@pytest.mark.parametrize("case", [*OPERATOR_CASES, *EVERY_OUTPUT], ids=str)
def test_the_operator(case):
    sm120.check_operator(case, "cuda")


@pytest.mark.parametrize(
    "pair", [NVFP4, MXFP4, MIXED, ("mxfp8_e5m2", "mxfp4"), ("mxfp8", "mxfp8")], ids=label
)
def test_several_tiles_on_each_sm(pair):
    sm120.check_gemm(pair, 2100, 2900, 1190, "cuda")


@pytest.mark.parametrize(("pair", "dtype"), GROUPED_CASES, ids=label)
def test_groups(pair, dtype):
    sm120.check_groups(pair, dtype, "cuda", k=1190)


def test_groups_with_several_tiles_on_each_sm():
    call, expected = sm120.grouped(NVFP4, [700, 700, 1333, 2040], 2100, 2504, 672, "cuda")
    quantized.check_result(call(), expected, torch.bfloat16)


@pytest.mark.parametrize("activation", [None, Gated()], ids=str)
@pytest.mark.parametrize("format", quantized.ALL_FORMATS)
def test_a_block_scaled_output_is_the_float32_one_quantized(format, activation):
    sm120.check_quantized_output(MIXED, format, activation, "cuda")


@pytest.mark.parametrize(("format", "activations"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")])
def test_a_layer_of_experts(format, activations):
    sm120.check_experts(format, activations, 150, "cuda")
