"""The order of turns, the checks, and the report."""

import collections
import itertools
import json

import pytest
import torch

from benchmarks.contenders import oracle, routings
from benchmarks.harness import graphs
from benchmarks.harness.bench import Outcome
from benchmarks.harness.cases import Kind, Suite, WrongResultError
from benchmarks.harness.report import BASELINE, Report, Result
from benchmarks.harness.timing import FEWEST_SAMPLES, turns
from benchmarks.shapes import MODELS, named


@pytest.mark.parametrize("count", range(2, 8))
def test_everyone_takes_each_place_and_follows_each_other_equally_often(count):
    order = list(turns("abcdefg"[:count]))
    rounds = [order[start : start + count] for start in range(0, len(order), count)]
    places = collections.Counter(pair for each in rounds for pair in enumerate(each))
    followers = collections.Counter(pair for each in rounds for pair in itertools.pairwise(each))
    assert len(rounds) >= FEWEST_SAMPLES
    assert (len(places), len(set(places.values()))) == (count**2, 1)
    assert (len(followers), len(set(followers.values()))) == (count * (count - 1), 1)


def test_one_bad_row_fails_and_a_result_cannot_pass_twice():
    expected = torch.randn(500, 64, dtype=torch.float64)
    right, wrong = expected.bfloat16(), expected.bfloat16()
    wrong[7] *= 1.02
    oracle.check(expected, (right, right.abs().max()))
    for result in (wrong, right, expected.float(), (expected.bfloat16(), 1.02 * expected.abs().max())):
        with pytest.raises(WrongResultError):
            oracle.check(expected, result)


def test_a_rotation_takes_other_experts_for_the_same_groups():
    (model,) = named("gpt-oss-20b")
    first, second = routings.rotation(model, routings.uniform(model, 3), torch.device("cpu"))
    assert not torch.isin(first, second).any()
    assert sorted(first.unique(return_counts=True)[1]) == sorted(second.unique(return_counts=True)[1])


def test_cases_come_model_by_model_and_those_that_compile_last():
    first, second = MODELS[:2]
    kinds = [
        Kind("compiled", list, [first], [1], compiles=True),
        Kind("plain", list, [second, first], [2, 3]),
        Kind("optional", list, [first], [4], optional=True),
    ]
    suite = Suite("some", "", 1, kinds)
    order = [(case.model, case.size) for case in suite.cases()]
    assert order == [(first, 2), (first, 3), (second, 2), (second, 3), (first, 1)]
    assert [case.size for case in suite.cases([first], optional=True)] == [2, 3, 4, 1]


def test_the_report_has_geometric_means_worst_cases_and_faults(tmp_path):
    def result(model, ours, peer, before):
        outcomes = [
            Outcome(
                "ours", ["peer, variant", "broken", BASELINE + "ours"], samples_us=[ours, ours, 9 * ours]
            ),
            Outcome("peer, variant", samples_us=[peer] * 3),
            Outcome(BASELINE + "ours", samples_us=[before] * 3),
            Outcome("broken", fault="it is wrong"),
        ]
        return Result("few", model, 8, outcomes, seconds=1.0)

    report = Report(tmp_path, {"card": "Some card"})
    for each in (result("A", 1, 8, 1), result("B", 4, 2, 16)):
        report.add("some", "A title.", each)
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "Speed over peer |" in text
    assert "| few | ours | 2 | 2.0 | 2.00 | 0.50 | B at 8 |" in text
    assert "| The whole suite | all | 2 | 2.0 | 2.00 | 1.00 | A at 8 |" in text
    assert "- few: broken, in 2 case(s): it is wrong" in text
    assert "Some card" in text
    (row,) = json.loads((tmp_path / "results.json").read_text())["suites"]["some"]["peer"]
    assert (row["speed"], row["worst"]) == pytest.approx((2, 0.5))


@pytest.mark.gpu
def test_a_graph_replays_every_call_and_gives_the_last_result():
    device = torch.device("cuda")
    counters = [torch.zeros((), device=device) for _ in range(3)]
    batch = graphs.replay(lambda counter: counter.add_(1), counters, device, rows=1)
    before = sum(counters).item()
    assert batch.run() is counters[-1]
    assert sum(counters).item() - before == batch.count == 9
