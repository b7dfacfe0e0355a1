"""Each example runs on the hardware that it finds, and its own check passes."""

import os

import pytest

from tests.support.calls import ROOT, python

LANGUAGE_MODEL, FINE_TUNE = (ROOT / "examples" / name for name in ("language_model.py", "fine_tune.py"))
OFFLINE = sorted(set((ROOT / "examples").glob("*.py")) - {LANGUAGE_MODEL, FINE_TUNE})


def run(device, script, *arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    search_path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "kernels")])
    )
    heading, *results = python(script, *arguments, PYTHONPATH=search_path, **hidden).splitlines()
    assert f"on {device}" in heading
    return results


@pytest.mark.parametrize("script", OFFLINE, ids=lambda path: path.name)
def test_example(script, device):
    results = run(device, script)
    assert results
    assert all(line.endswith("ok") for line in results)


def test_language_model(monkeypatch):
    """It downloads its model, and GPU hosts may have no network, so it runs on the CPU alone."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in conftest.py
    results = run("cpu", LANGUAGE_MODEL, "--formats=mxfp8", "--weight-only", "--tokens=64", "--new-tokens=1")
    dense, quantized = (line.strip("| ").split(" | ") for line in results[-2:])
    assert dense[:3] == ["bfloat16", "bfloat16", "269.0"]
    assert quantized[:3] == ["mxfp8", "bfloat16", "166.7"]
    assert float(quantized[3]) == pytest.approx(float(dense[3]), rel=0.1)
    assert dense[4] == quantized[4] == "The capital of France is Paris"


def test_fine_tune(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [line.rpartition(": ")[2] for line in run("cpu", FINE_TUNE, "--steps=2")] == ["ok", "ok"]
