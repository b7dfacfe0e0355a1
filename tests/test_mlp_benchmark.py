"""The mlp suite at small sizes on the CPU."""

import dataclasses
import functools

import pytest
import torch

import gemm_amax
from benchmarks.harness import run_case
from benchmarks.suites import mlp
from tests.test_benchmarks import CPU, fake_timer

SUITE = dataclasses.replace(mlp.SUITE, timer=fake_timer)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(mlp, "WIDTH", 128)
    monkeypatch.setattr(mlp, "HIDDEN", 192)
    monkeypatch.setattr(mlp, "MS", (20,))


def outcomes():
    rows = [row for case in SUITE.cases(CPU) for row in run_case(case, SUITE)]
    return {(row.contender, row.reason.partition(" has ")[0] or row.status) for row in rows}


def test_every_contender_passes_its_check(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    assert outcomes() == {(name, "timed") for name in (mlp.GATED, mlp.COMPILED, mlp.BARE)}


GATED_ROW = "beyond MXFP8's rounding, a gated row"


@pytest.mark.parametrize(
    ("is_first", "fault", "gated", "bare"),
    [
        (True, {"alpha": 1.02}, GATED_ROW, "a row of C"),
        (False, {"alpha": 1.02}, "a row of C", "a row of C"),
        (True, {"activation": gemm_amax.Gated("gelu")}, GATED_ROW, None),
        (True, {"out_format": "mxfp8_e5m2"}, "the gate gives", None),
    ],
)
def test_a_fault_in_either_product_is_refused(is_first, fault, gated, bare, monkeypatch):
    honest = gemm_amax.gemm

    def spoiled(a, b, **options):
        is_target = (a.shape[1] == mlp.WIDTH) == is_first and (bare or "activation" in options)
        return honest(a, b, **(options | fault if is_target else options))

    monkeypatch.setattr(gemm_amax, "gemm", spoiled)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    expected = {mlp.GATED: gated, mlp.COMPILED: gated, mlp.BARE: bare or "timed"}
    assert {(name, outcome[: len(expected[name])]) for name, outcome in outcomes()} == set(expected.items())
