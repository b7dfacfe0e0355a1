import functools
import os
import zlib

import pytest
import torch

from tests.interpreted import harness
from tests.interpreted.harness import StandIn
from tests.support.calls import forget_plans


@pytest.fixture
def seed(request):
    """Of the schedules. Each test has its own, and INTERPRETER_SEED changes them all."""
    return zlib.crc32(f"{os.environ.get('INTERPRETER_SEED', '')}{request.node.name}".encode())


def standing_in(arch, monkeypatch, seed):
    stand_in = StandIn(seed, arch)
    stand_in.install(monkeypatch)
    forget_plans()
    yield stand_in
    forget_plans()


@pytest.fixture
def blackwell(monkeypatch, seed):
    """Makes the library take CPU tensors for tensors on a Blackwell GPU."""
    yield from standing_in("sm_100a", monkeypatch, seed)


@pytest.fixture
def hopper(monkeypatch, seed):
    yield from standing_in("sm_90a", monkeypatch, seed)


@pytest.fixture
def sm120(monkeypatch, seed):
    yield from standing_in("sm_120a", monkeypatch, seed)


@pytest.fixture
def cublas(monkeypatch):
    """A float32 product stands in for it."""
    monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))


@pytest.fixture
def older_compiler(monkeypatch):
    """Kernels are compiled afresh, with only the instructions of CUDA 12.9."""
    for feature in ("has_e8m0_blocks_of_16", "has_fp4_converter"):
        monkeypatch.setattr(f"gemm_amax_kernels.arch.target.{feature}", lambda: False)
    monkeypatch.setattr(harness, "library", functools.cache(harness.library.__wrapped__))
