"""The benchmark's logic, on the CPU, with a stand-in for the clock."""

import dataclasses
import itertools
import json
import sys
from collections import Counter

import pytest
import torch

import gemm_amax
from benchmarks import graphs, ours, peers, report, rotating, timing
from benchmarks.__main__ import main
from benchmarks.harness import Absent, Case, Contender, Suite, run_case
from benchmarks.oracle import Product
from benchmarks.suites import SUITES, decode, fp8, gemm, llama, portable, quantize
from gemm_amax.fp8_gemm import matmul_fp8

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


@pytest.mark.parametrize("names", ["ab", "abc", "abcd", "abcdefg"])
def test_every_contender_follows_each_other_equally_often(names):
    order = list(timing.turns(names, rotations=2))
    rounds = [order[start : start + len(names)] for start in range(0, len(order), len(names))]
    neighbours = Counter(pair for each in rounds for pair in itertools.pairwise(each))
    assert neighbours == dict.fromkeys(itertools.permutations(names, 2), 2)


def uncompiled_composed(a, b, product):
    def run():
        c = a.values @ b.values.T
        return c, c.abs().max()

    return Contender(peers.COMPOSED, run, product.check_c_and_amax)


@pytest.fixture
def run_small(monkeypatch):
    """Runs a suite at small sizes, without the peers that need a GPU."""
    monkeypatch.setattr(gemm, "SIZES", [(160, 96, 192)])
    monkeypatch.setattr(llama, "SHAPES", [(96, 192), (160, 64)])
    for module, rows in ((decode, "N"), (fp8, "N"), (quantize, "ROWS")):
        monkeypatch.setattr(module, rows, 128)
        monkeypatch.setattr(module, "K", 192)
    monkeypatch.setattr(portable, "SHAPES", [(96, 192)])
    monkeypatch.setattr(fp8, "MS", (1, 16))
    monkeypatch.setattr(llama, "MS", (1, 2, 130))
    monkeypatch.setattr(quantize, "WITH_TORCHAO", ())
    monkeypatch.setattr(peers, "composed", uncompiled_composed)
    for package in ("humming", "humming.layer", "deepspeed"):
        monkeypatch.setitem(sys.modules, package, None)

    def run(name):
        suite = dataclasses.replace(SUITES[name], timer=fake_timer)
        return [row for case in suite.cases(CPU) for row in run_case(case, suite)]

    return run


TIMED_AND_ABSENT = {
    "gemm": (
        {"gemm_amax_wrapper", ours.FAST, peers.CUBLAS_BF16, peers.COMPOSED, peers.PER_TENSOR_FP8},
        set(),
    ),
    "decode": ({"gemm", peers.CUBLAS_BF16, "memory floor"}, {"humming-kernels"}),
    "portable": ({"gemm", rotating.PORTABLE, rotating.LAYER, rotating.PORTABLE_LAYER}, set()),
    "llama": ({"gemm", peers.CUBLAS_BF16, peers.COMPOSED}, set()),
    "fp8": ({"matmul_fp8", peers.CUBLAS_BF16}, {"DeepSpeed"}),
    "host": (
        {"GemmAmax.execute", "GemmAmax.execute, dlpack=False", "gemm_amax_wrapper", peers.SCALED_MM},
        set(),
    ),
    "quantize": ({"quantize", "copy"}, set()),
}


@pytest.mark.parametrize("name", TIMED_AND_ABSENT)
def test_suites_pass_their_own_checks(name, run_small):
    timed, absent = TIMED_AND_ABSENT[name]
    expected = {(each, "timed") for each in timed} | {(each, "absent") for each in absent}
    assert {(row.contender, row.status) for row in run_small(name)} == expected


@pytest.mark.parametrize("name", ["decode", "llama"])
def test_a_wrong_gemm_is_refused(name, run_small, monkeypatch):
    honest = gemm_amax.gemm
    monkeypatch.setattr(gemm_amax, "gemm", lambda a, b: honest(a, b, alpha=1.02))
    assert {row.status for row in run_small(name) if row.contender == "gemm"} == {"refused"}


@pytest.mark.parametrize(("factor", "status"), [(1.0, "timed"), (1.02, "refused")])
def test_deepspeed_must_agree_in_every_element(factor, status, run_small, monkeypatch):
    def stand_in(*arguments):
        c = matmul_fp8(*arguments)
        c[0, c[0].abs().argsort()[64]] *= factor  # Too little for the check of a row's norm to notice.
        return c

    monkeypatch.setattr(fp8, "load_deepspeed", lambda: stand_in)
    rows = [row for row in run_small("fp8") if row.contender == "DeepSpeed"]
    assert {(row.status, "from matmul_fp8" in row.reason) for row in rows} == {(status, status == "refused")}


def test_a_sweep_is_reported_with_a_column_for_each_m(tmp_path):
    wrong = contender("ours", lambda c, amax: (c * 2, amax))
    cases = [
        Case("shape", [first, contender("peer")], m) for m, first in ((1, contender("ours")), (8, wrong))
    ]
    rows = [row for case in cases for row in run_case(case, SUITE)]
    text = report.write(SUITE, rows, report.Environment("Some card", "2000-01-01", {}), tmp_path)
    assert "| ours, µs; M = | 1 | 8 |\n| --- | --: | --: |\n| shape | 10.0 | refused |" in text
    assert "| vs peer; M = | 1 | 8 |\n| --- | --: | --: |\n| shape | 2.00 |  |" in text
    assert [row["m"] for row in json.loads((tmp_path / "toy.json").read_text())["rows"]] == [1, 1, 8, 8]
    assert (tmp_path / "toy.png").read_bytes().startswith(b"\x89PNG")


def test_a_replay_goes_through_every_weight(device):
    uses = [torch.zeros((), device=device) for _ in range(3)]
    batch = graphs.replay(lambda count: count.add_(1), uses, torch.device(device), laps=2)
    batch()
    for count in uses:
        count.zero_()
    assert batch() is uses[-1]
    assert (batch.count, [count.item() for count in uses]) == (6, [2, 2, 2])


def test_without_a_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="need a Hopper or Blackwell GPU"):
        main([])
