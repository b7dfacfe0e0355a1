"""A bench in a process of its own, which imports the library from one checkout.

Two checkouts cannot share a process: their packages and their torch operators have the same names.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Collection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import describe_machine

PACKAGES = ("api_base", "gemm_amax", "gemm_amax_kernels")


class WorkerError(Exception):
    """The worker has died, or has been stopped."""


def _import_library(tree: Path) -> None:
    sys.path[:0] = [str(tree), str(tree / "kernels")]
    for package in PACKAGES:
        found = Path(importlib.import_module(package).__file__ or "")
        if not found.is_relative_to(tree):
            raise ImportError(f"{package}: expected the one in {tree}, got {found}")


def _serve(pipe: Connection, tree: Path, device: torch.device, sources: Collection[str], cache: str) -> None:
    # Inductor's keys name an operator, and know nothing of which checkout defines it.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    _import_library(tree)
    # The bench collects between cases. A collection would slow a sample, or free a graph during a capture.
    gc.disable()
    gc.freeze()
    bench = Bench(device, sources)
    calls: dict[str, Any] = {"prepare": bench.prepare, "sample": bench.sample, "describe": describe_machine}
    with contextlib.suppress(EOFError):
        while True:
            name, arguments = pipe.recv()
            pipe.send(calls[name](*arguments))


class Worker:
    """It starts with the first request, and again after it has died. `prefix` goes before its names."""

    def __init__(self, tree: Path, device: torch.device, sources: Collection[str], prefix: str = "") -> None:
        self.prefix = prefix
        self._cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._arguments = (tree.resolve(), device, sources, self._cache.name)
        self._process: Any = None

    def send(self, name: str, *arguments: object) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
        with contextlib.suppress(OSError):  # `receive` reports it.
            self._pipe.send((name, arguments))

    def receive(self, deadline: float) -> Any:
        """The answer to the last request. `deadline` is by `time.monotonic`."""
        try:
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
            reason = "it was stopped at the time limit"
        except (EOFError, OSError):
            reason = "its process died"
        self.stop()
        raise WorkerError(reason)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def close(self) -> None:
        self.stop()
        self._cache.cleanup()
