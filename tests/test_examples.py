"""Each example runs on the hardware that it finds, and its own check passes."""

import os

import pytest

from tests.calls import ROOT, python


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(script, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    search_path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "kernels")])
    )
    heading, *results = python(script, PYTHONPATH=search_path, **hidden).splitlines()
    assert f"on {device}" in heading
    assert results
    assert all(line.endswith("ok") for line in results)
