"""A fast kernel, on blocks of zeros that came with a large scale."""

import pytest
import torch

from gemm_amax import grouped_gemm
from tests.support.calls import only_route
from tests.support.quantized import FAST_BOUND, Plain, check_within, product, with_blocks_of_zeros

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]


@pytest.mark.parametrize("format", ["mxfp4", pytest.param("mxfp8", marks=pytest.mark.slow)])
def test_they_do_not_set_the_scale_that_the_others_are_folded_to(hopper, format):
    a, b = with_blocks_of_zeros((5, 256), "mxfp8"), with_blocks_of_zeros((32, 256), format, seed=1)
    experts, offs = Plain(format, b.codes[None], b.scales[None]).tensor(), torch.tensor([5]).int()
    with only_route("grouped narrow fast"):
        result = grouped_gemm(a.tensor(), experts, offs, out_dtype=torch.float32, precision="fast")
    check_within(FAST_BOUND, result, product(a, b))
