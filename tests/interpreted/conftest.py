import os
import zlib

import pytest

from api_base import cache, device
from gemm_amax import _terms
from tests.calls import forget_plans
from tests.interpreted.harness import Blackwell


@pytest.fixture
def seed(request):
    """Of the schedules. Each test has its own, and INTERPRETER_SEED changes them all."""
    return zlib.crc32(f"{os.environ.get('INTERPRETER_SEED', '')}{request.node.name}".encode())


@pytest.fixture
def blackwell(monkeypatch, seed):
    """Makes the library take CPU tensors for tensors on a Blackwell GPU."""
    stand_in = Blackwell(seed)
    monkeypatch.setattr(device, "inspect", stand_in.inspect)
    monkeypatch.setattr(cache, "load", stand_in.load)
    monkeypatch.setattr(_terms, "as_argument", stand_in.noting_terms(_terms.as_argument))
    forget_plans()
    yield stand_in
    forget_plans()
