"""Tests that every back end must pass, run again on each of Blackwell's kernels for many rows."""

# ruff: noqa: F401

import contextlib

import pytest

from tests.api.test_faults import (
    test_a_nan_is_not_lost_in_the_reduction,
    test_another_k_at_execute_with_the_old_scales,
    test_offsets_beyond_32_bits,
    test_packed_output,
    test_uint8_is_checked_as_fp4,
)
from tests.api.test_numbers import (
    test_a_new_nan_replaces_an_old_inf,
    test_amax_accumulates_over_calls,
    test_amax_finds_one_negative_peak,
    test_amax_is_taken_before_saturation,
    test_amax_of_any_rank_leaves_its_neighbours_alone,
    test_c_is_rounded_once,
    test_every_element_code,
    test_every_scale_byte,
    test_execute_merges_into_amax,
    test_inf_in_a_ragged_c_gives_amax_inf,
    test_nan_scale_makes_a_block_of_zeros_nan,
    test_rounding_from_underflow_to_overflow,
    test_scale_byte_zero_is_not_zero,
    test_subnormal_results_survive,
)
from tests.api.test_operator import (
    test_batches_interleaved_with_rows,
    test_one_tensor_as_both_operands,
    test_operand_broadcast_along_l,
    test_stride_of_a_size_one_dimension_means_nothing,
)
from tests.support import sm120

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler, pytest.mark.slow]


@pytest.fixture(params=["sm_100a", "sm_120a"])
def device(request, blackwell, cublas):
    blackwell.arch = request.param
    with sm120.forced("sm_120a") if request.param == "sm_120a" else contextlib.nullcontext():
        yield "cpu"
    assert blackwell.traces, "the test never reached the kernel"
