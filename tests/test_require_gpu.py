"""`--require-gpu`, with which a run that was meant for a GPU cannot pass without one."""

import pytest

from tests.support.calls import python

TESTS = """
import pytest

@pytest.mark.gpu
def test_marked(): pass

@pytest.mark.gpu
@pytest.mark.skipif(True, reason="needs two GPUs")
def test_marked_and_skipped(): pass

def test_on_each_device(device): pass
"""


@pytest.mark.parametrize(
    ("options", "summary", "status"),
    [([], "1 passed, 3 skipped", "0"), (["--require-gpu"], "1 passed, 3 errors", "1")],
)
def test_without_a_gpu(tmp_path, options, summary, status):
    (tmp_path / "test_some.py").write_text(TESTS)
    script = "import sys, pytest; print(int(pytest.main(sys.argv[1:])))"
    arguments = ("-q", "-c", "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider", *options)
    lines = python("-c", script, *arguments, tmp_path, CUDA_VISIBLE_DEVICES="").splitlines()
    assert lines[-1] == status
    assert lines[-2].startswith(summary)
