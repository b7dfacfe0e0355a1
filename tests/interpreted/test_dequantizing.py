"""Decoding for cuBLAS, which Blackwell does for many rows, and what else SM120 runs."""

import math
import random

import pytest
import torch

from gemm_amax import gemm
from gemm_amax._routes import dequantizing
from tests.api import test_numbers
from tests.support.calls import only_route, run
from tests.support.cases import Case, random_case
from tests.support.quantized import (
    as_argument,
    check_result,
    exact_operands,
    label,
    normal,
    product,
    with_global_scales,
)

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler, pytest.mark.usefixtures("cublas")]
ROUTE = "dequantizing"


def names(gpu):
    return [config.name.split("_")[0] for config in gpu.configs]


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("kind", ["mxfp8", "mxfp8_e5m2", torch.bfloat16, torch.float16], ids=label)
def test_many_rows_of_another_width(blackwell, kind, batch):
    a, b = exact_operands(130, 21, 70, (kind, "mxfp4"), "cpu", batch)
    is_scaled = isinstance(kind, str)
    a = with_global_scales(a, (*batch, 130, 1)) if is_scaled else a
    b = with_global_scales(b, (*batch, 21, 1), seed=1)
    terms = {"bias": normal(21, seed=1), "alpha": 0.3}
    check_result(gemm(as_argument(a), b.tensor(), **terms), product(a, b, **terms))
    assert [config.format.name for config in blackwell.configs[:-1]] == [kind] * is_scaled + ["mxfp4"]


@pytest.mark.parametrize(("n", "batch", "slabs"), [(300, (), 3), (130, (2,), 4), (40, (7,), 3)], ids=str)
def test_b_is_decoded_a_slab_at_a_time(sm120, monkeypatch, n, batch, slabs):
    monkeypatch.setattr(dequantizing, "SLAB_BYTES", 128 * 64 * 2)
    a, b = exact_operands(3, n, 64, (torch.bfloat16, "nvfp4"), "cpu", batch)
    with only_route(ROUTE):
        check_result(gemm(a, b.tensor()), product(a, b))
    assert names(sm120) == ["dequantize", "finish"] * slabs


@pytest.mark.parametrize(("batch", "dtype"), [((), torch.float8_e4m3fn), ((3,), torch.float32)], ids=str)
def test_the_sums_are_finished_a_window_at_a_time(sm120, monkeypatch, batch, dtype):
    monkeypatch.setattr(dequantizing, "SLAB_BYTES", 640 * 32 * 2)
    monkeypatch.setattr(dequantizing, "SUMS_BYTES", 640 * 17 * 4)
    a, b = exact_operands(37, 643, 32, ("nvfp4", "nvfp4"), "cpu", batch)
    a, b = with_global_scales(a, (*batch, 37, 1)), with_global_scales(b, (*batch, 643, 1), seed=1)
    terms = {"bias": normal(643, seed=1), "alpha": normal(643, seed=2)}
    with only_route(ROUTE):
        check_result(gemm(a.tensor(), b.tensor(), out_dtype=dtype, **terms), product(a, b, **terms), dtype)
    assert names(sm120).count("finish") == (3 + 1) * math.prod(batch)


def test_the_operator_keeps_an_old_nan_in_amax(sm120):
    with only_route(ROUTE):
        test_numbers.test_an_old_nan_stays(-0x400000, Case(), "cpu")
    assert names(sm120)[-1] == "finish"


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (Case(5, 16, 160), ["tokens", "gemv"]),
        (Case(144, 16, 160, majors="mk"), ["dequantize", "dequantize", "finish"]),
    ],
    ids=str,
)
def test_sm120_decodes_few_rows_and_transposed_operands(sm120, case, kernels):
    run(case.build("cpu")).check()
    assert names(sm120) == kernels


@pytest.mark.parametrize("seed", range(12))
def test_the_operator_on_sm120_in_any_layout(sm120, seed):
    problem = random_case(random.Random(seed), largest=160).build("cpu")
    run(problem).check()
