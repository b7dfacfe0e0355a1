"""The benchmark's logic, on the CPU, with a stand-in for the clock."""

import dataclasses
import json
from collections import Counter

import pytest
import torch

from benchmarks import report, timing
from benchmarks.__main__ import main
from benchmarks.harness import Absent, Case, Contender, Suite, run_case
from benchmarks.oracle import Product
from benchmarks.suites import SUITES, gemm

CPU = torch.device("cpu")


def fake_timer(calls):
    """The first contender takes 10 µs, the second 20, and so on."""
    return {name: [9.0 * place, 10.0 * place, 11.0 * place] for place, name in enumerate(calls, 1)}


SUITE = Suite("toy", "A toy", lambda device: [], fake_timer, baselines=("peer", "missing"))


def contender(name, spoil=lambda c, amax: (c, amax)):
    a, b = torch.randn(256, 64), torch.randn(96, 64)

    def run():
        c = a @ b.T
        return spoil(c.bfloat16(), c.abs().max())

    return Contender(name, run, Product(a, b).check_c_and_amax)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda c, amax: (c * 1.02, amax), "a row of C"),
        (lambda c, amax: (c.index_fill(0, torch.tensor(200), 0), amax), "a row of C"),
        (lambda c, amax: (c.index_fill(1, torch.tensor(5), torch.nan), amax), "a row of C"),
        (lambda c, amax: (c.T, amax), "expected bfloat16 (256, 96)"),
        (lambda c, amax: (c.float(), amax), "expected bfloat16"),
        (lambda c, amax: (c, amax * 0.99), "amax"),
        (lambda c, amax: (c, amax * torch.nan), "amax"),
        (lambda c, amax: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_contender_is_refused_and_not_timed(spoil, reason):
    wrong, right = run_case(Case("case", [contender("wrong", spoil), contender("peer")]), SUITE)
    assert (wrong.status, wrong.median_us) == ("refused", None)
    assert reason in wrong.reason
    assert (right.status, right.median_us) == ("timed", 10.0)


def test_a_result_left_over_from_an_earlier_call_is_refused():
    honest = contender("lazy")
    result = honest.run()
    (row,) = run_case(Case("case", [dataclasses.replace(honest, run=lambda: result)]), SUITE)
    assert row.status == "refused"


def test_reports_are_written(tmp_path):
    case = Case("case", [contender("ours"), contender("peer"), Absent("missing", "not installed")])
    environment = report.Environment("Some card", "2000-01-01", {"torch": "2.8", "triton": None})
    text = report.write(SUITE, run_case(case, SUITE), environment, tmp_path)

    assert (tmp_path / "toy.md").read_text(encoding="utf-8") == text
    assert "| case | ours | 10.0 | 10.0% | 2.00× |" in text
    assert "missing, absent: not installed" in text
    record = json.loads((tmp_path / "toy.json").read_text())
    assert (record["card"], record["versions"]["torch"]) == ("Some card", "2.8")
    assert [row["speedup"] for row in record["rows"]] == [{"peer": 2.0}, {"peer": 1.0}, {}]
    assert (tmp_path / "toy.png").read_bytes().startswith(b"\x89PNG")


def test_every_contender_takes_every_place_equally_often():
    places = Counter((name, turn % 3) for turn, name in enumerate(timing.turns("abc", rotations=2)))
    assert places == {(name, place): 2 for name in "abc" for place in range(3)}


@pytest.mark.parametrize("name", SUITES)
def test_suites_pass_their_own_checks(name, monkeypatch):
    monkeypatch.setattr(gemm, "SIZES", [(160, 96, 192)])
    monkeypatch.setattr(gemm.peers, "composed", lambda *_: Absent("composed", "Triton needs a GPU"))
    suite = dataclasses.replace(SUITES[name], timer=fake_timer)
    rows = [row for case in suite.cases(CPU) for row in run_case(case, suite)]
    assert [row for row in rows if row.status == "refused"] == []
    assert any(row.contender == "gemm_amax_wrapper" and row.speedup for row in rows)


def test_without_a_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="need a Hopper or Blackwell GPU"):
        main([])
