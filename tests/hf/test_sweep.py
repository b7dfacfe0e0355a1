"""In every architecture, a saved model gives the same logits or raises. `tests.support.sweep` runs them."""

import json
import subprocess
import sys

import pytest

from tests.support.calls import ROOT

pytest.importorskip("transformers")


def sweep(*arguments):
    """What came of each check of each architecture that could be built."""
    command = [sys.executable, "-m", "tests.support.sweep", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    rows = map(json.loads, done.stdout.splitlines())
    return {row["name"]: row["outcomes"] for row in rows if "outcomes" in row}


def faults(results):
    """Only plain transformers may raise."""
    return {
        (name, format, check): outcome
        for name, formats in results.items()
        for format, checks in formats.items()
        for check, outcome in checks.items()
        if outcome != "same" and not (check == "plain" and outcome.startswith("raises"))
    }


def share_read_by_plain_transformers(results):
    plain = [checks["plain"] for formats in results.values() for checks in formats.values()]
    return plain.count("same") / len(plain)


def test_a_seeded_sample():
    results = sweep("--sample", "12")
    assert len(results) == 12
    assert faults(results) == {}
    assert share_read_by_plain_transformers(results) > 0.5


@pytest.mark.slow
def test_every_architecture():
    results = sweep()
    assert len(results) > 400
    for checks in results.pop("causal/rwkv/RwkvForCausalLM").values():  # it divides its weights as it runs
        assert all("cannot be changed" in checks[each] for each in ("twin", "ours"))
        assert checks["plain"].startswith("raises")
    assert faults(results) == {}
    assert share_read_by_plain_transformers(results) > 0.5
