"""`python -m gemm_amax check` passes where all is well, and otherwise names the route and the case."""

import os
import time

import pytest
import torch

from gemm_amax import _routes
from gemm_amax._check import report
from gemm_amax._check.cases import CASES, Case
from gemm_amax._core.problem import GemmProblem
from gemm_amax._routes.reference import product
from tests.support.calls import python


def test_it_passes_and_names_every_route(device):
    printed = python("-m", "gemm_amax", "check", **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))
    arch = _routes.supported_device(torch.empty(0, device=device).device, "test").arch
    assert all(f"\n{name}  " in printed for name in _routes.names(arch))
    assert printed.endswith("Every route gave the right results.\n")


def one_wrong_value(setting):
    honest = product._sums

    def spoiled(*arguments):
        product._sums = honest
        sums = honest(*arguments)
        sums[0, 1, 2] *= 1.01
        return sums

    product._sums = spoiled
    return CASES[0].build(setting)


def hang(setting):
    time.sleep(600)


def crash(setting):
    os._exit(7)


def error(setting):
    raise RuntimeError("an illegal\nmemory access")


def test_each_kind_of_fault_is_reported_by_name_and_the_rest_still_run(capsys, monkeypatch):
    planted = [Case(each.__name__, GemmProblem, each) for each in (one_wrong_value, hang, crash, error)]
    monkeypatch.setattr(_routes, "names", lambda arch: {"reference": GemmProblem})
    assert report.check(torch.device("cpu"), 5, [*planted, CASES[0]]) == 4
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].startswith("reference one_wrong_value WRONG error")
    assert lines[1:4] == [
        "reference hang HUNG no result in 5 s",
        "reference crash CRASHED exit code 7",
        "reference error FAILED RuntimeError: an illegal memory access",
    ]
    assert " ok " in lines[4]


def test_a_senseless_time_limit_is_refused(capsys):
    from gemm_amax.__main__ import main

    with pytest.raises(SystemExit):
        main(["check", "--time-limit", "nan"])
    assert "--time-limit must be" in capsys.readouterr().err
