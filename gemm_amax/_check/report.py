"""Run the trials in a child process, so that a hang or a crash is one line of the report."""

import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gemm_amax import _routes
from gemm_amax._check import trial
from gemm_amax._check.cases import CASES, Case
from gemm_amax._check.trial import Outcome

Job = tuple[str, Case]  # the name of some candidates, and a case for them
_READY = "ready"
_SECONDS_TO_START = 120


def _work(device: torch.device, jobs: Sequence[Job], parent: Any) -> None:
    """An error ends it, since CUDA's spoil the process."""
    parent.send(_READY)
    try:
        for job in jobs:
            parent.send(trial.run(device, *job))
    except Exception as error:
        parent.send(Outcome("FAILED", " ".join(f"{type(error).__name__}: {error}".split())))


def _in_one_child(device: torch.device, jobs: Sequence[Job], seconds: float) -> Iterator[Outcome]:
    """At least one outcome. It stops at any that the child does not survive."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(device, jobs, theirs), daemon=True)
    child.start()
    theirs.close()
    try:
        if ours.poll(_SECONDS_TO_START):
            ours.recv()
        for _ in jobs:
            outcome = ours.recv() if ours.poll(seconds) else Outcome("HUNG", f"no result in {seconds:g} s")
            yield outcome
            if outcome.status in ("HUNG", "FAILED"):
                return
    except EOFError:
        child.join()
        yield Outcome("CRASHED", f"exit code {child.exitcode}")
    finally:
        child.kill()


def _outcomes(device: torch.device, jobs: Sequence[Job], seconds: float) -> Iterator[Outcome]:
    done = 0
    while done < len(jobs):
        for outcome in _in_one_child(device, jobs[done:], seconds):
            done += 1
            yield outcome


def check(device: torch.device, seconds: float, cases: Sequence[Case] = CASES) -> int:
    """Print a line for each name of candidates and each case that they take. Returns the number of faults."""
    names = _routes.names(_routes.supported_device(device, "check").arch)
    jobs = [(name, case) for name, type in names.items() for case in cases if case.problem_type is type]
    untried, faults = dict.fromkeys(name for name, _ in jobs), 0
    for (name, case), outcome in zip(jobs, _outcomes(device, jobs, seconds), strict=True):
        if outcome.status != "not taken":
            untried.pop(name, None)
            faults += outcome.status != "ok"
            print(f"{name:<38}{case.name:<42}{outcome.status:<8}{outcome.detail}", flush=True)
    for name in untried:
        print(f"{name:<80}UNTRIED it took none of the cases")
    return faults + len(untried)
