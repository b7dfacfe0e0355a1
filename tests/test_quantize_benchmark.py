"""The quantize suite at a small size on the CPU, with torchao left uncompiled."""

import dataclasses

import pytest
import torch

import gemm_amax
from benchmarks.harness import run_case
from benchmarks.suites import quantize
from tests.test_benchmarks import CPU, fake_timer


@pytest.fixture
def statuses(monkeypatch):
    monkeypatch.setattr(quantize, "ROWS", 160)
    monkeypatch.setattr(quantize, "K", 192)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    suite = dataclasses.replace(quantize.SUITE, timer=fake_timer)
    return lambda: {(row.contender, row.status) for case in suite.cases(CPU) for row in run_case(case, suite)}


def test_every_contender_passes_its_check(statuses):
    assert statuses() == {("quantize", "timed"), ("copy", "timed"), ("torchao, compiled", "timed")}


def test_one_wrong_element_is_refused(statuses, monkeypatch):
    honest = gemm_amax.quantize

    def spoiled(*arguments, **options):
        q = honest(*arguments, **options)
        q.data.view(torch.uint8)[-1, -1] ^= 1
        return q

    monkeypatch.setattr(gemm_amax, "quantize", spoiled)
    assert {status for name, status in statuses() if name == "quantize"} == {"refused"}
