"""The training suite's checks, at a small size on the CPU."""

import dataclasses

import pytest
import torch

from benchmarks.harness import run_case
from benchmarks.suites import train
from gemm_amax.float8 import _products
from tests.test_float8 import RECIPES, TORCHAO_RECIPES, supply_row_scales


@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_only_right_contenders_are_timed(factor, monkeypatch):
    supply_row_scales(monkeypatch)
    honest = _products.gemm
    monkeypatch.setattr(_products, "gemm", lambda *args, **named: honest(*args, alpha=factor, **named))
    monkeypatch.setattr(train, "TOKENS", 64)
    monkeypatch.setattr(train, "FEATURES", 96)
    monkeypatch.setattr(torch, "compile", lambda layer, **options: layer)
    suite = dataclasses.replace(train.SUITE, timer=lambda calls: dict.fromkeys(calls, (1.0, 2.0)))
    (case,) = suite.cases(torch.device("cpu"))
    expected = dict.fromkeys(
        ["bfloat16", *RECIPES, *(f"torchao {each}" for each in TORCHAO_RECIPES)], "timed"
    )
    expected["mxfp8"] = "timed" if factor == 1 else "refused"
    assert {row.contender: row.status for row in run_case(case, suite)} == expected
