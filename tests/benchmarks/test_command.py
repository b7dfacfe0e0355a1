"""The command, with real workers and a suite whose clock reads a number in place of the time."""

import json
import os
import shutil

import pytest
import torch

import gemm_amax
from benchmarks import __main__ as command
from benchmarks.harness.bench import Bench
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite, Trial, WrongResultError
from benchmarks.harness.runner import OUT_OF_TIME, run_cases
from benchmarks.harness.timing import Batch
from benchmarks.shapes import MODELS


def read(batch, device):
    return batch.run()


def library():
    return Trial(Batch(lambda: getattr(gemm_amax, "MICROSECONDS", 2.0)), lambda result: None)


def refuse(result):
    raise WrongResultError("it is off")


def spoil():
    Bench._is_usable = lambda self: False
    raise RuntimeError("an illegal address")


def contenders(model, size, device):
    if size == 1:
        yield Contender("spoiler", spoil, source=TORCH)
    yield Contender("ours", library, ["peer", "wrong"])
    yield Contender("peer", lambda: Trial(Batch(lambda: 6.0), lambda result: None), source=TORCH)
    yield Contender("wrong", lambda: Trial(Batch(lambda: 1.0), refuse), source=TORCH)
    yield Contender("unasked", spoil, source="humming")
    if size == 3:
        yield Contender("crash", lambda: os._exit(1), source=TORCH)


SUITE = Suite("some", "A title.", 600, [Kind("few", contenders, MODELS[:1], (1, 2, 3), read)])


def test_each_checkout_runs_its_own_code_and_no_fault_ends_the_run(tmp_path, monkeypatch):
    for package in ("api_base", "gemm_amax", "kernels/gemm_amax_kernels"):
        shutil.copytree(command.HERE.parent / package, tmp_path / package)
    with (tmp_path / "gemm_amax/__init__.py").open("a") as file:
        file.write("MICROSECONDS = 3.0\n")
    monkeypatch.setattr(command, "SUITES", {"some": SUITE})
    arguments = command.parse_arguments(["--baseline", str(tmp_path), "--out", str(tmp_path / "out")])
    assert command.run(arguments, torch.device("cpu")) == 5

    tables = json.loads((tmp_path / "out/results.json").read_text())["suites"]["some"]
    assert {rival: (rows[0]["cases"], rows[0]["worst"]) for rival, rows in tables.items()} == {
        "peer": (2, 3.0),
        "the baseline": (2, 1.5),
    }
    cases = [json.loads(line) for line in (tmp_path / "out/cases.jsonl").read_text().splitlines()]
    faults = [
        {each["contender"]: each["fault"] for each in case["outcomes"] if each["fault"]} for case in cases
    ]
    assert faults[0] == {
        "spoiler": "RuntimeError: an illegal address",
        "wrong": "WrongResultError: it is off",
    }
    assert faults[2] == {"every contender": "its process died"}


def test_no_case_starts_after_the_time_limit():
    results = run_cases(SUITE.cases(), workers=[], deadline=0.0)
    assert [outcome.fault for result in results for outcome in result.outcomes] == [OUT_OF_TIME] * 3


@pytest.mark.parametrize("argv", [["gemm"], ["--baseline", "nowhere"], ["--models", "GPT-2"]])
def test_bad_arguments_are_named(argv, capsys):
    with pytest.raises(SystemExit):
        command.parse_arguments(argv)
    assert argv[-1] in capsys.readouterr().err
