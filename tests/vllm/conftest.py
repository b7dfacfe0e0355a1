import functools
import importlib.util
import sys

import pytest

from tests.support.serving.checkpoints import write

IS_INSTALLED = importlib.util.find_spec("vllm") is not None


@pytest.fixture(autouse=True)
def _vllm_only_in_engines(monkeypatch):
    """Only their processes are set up for it. ModelOpt would import it here."""
    if not IS_INSTALLED:
        pytest.skip("needs vLLM, which .ci/run shows how to install without a GPU")
    monkeypatch.setitem(sys.modules, "vllm", None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From one of `CHECKPOINTS`, and optionally a seed, to a folder that the test leaves as it is."""
    return functools.cache(lambda name, seed=None: write(name, tmp_path_factory.mktemp("model"), seed))


@pytest.fixture(scope="session")
def hf():
    return importlib.import_module("gemm_amax.hf")
