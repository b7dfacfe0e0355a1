"""Runs cases on the workers. They prepare side by side, and then take turns on the card, sample by sample."""

import functools
import time
from collections.abc import Iterator, Sequence

from benchmarks.harness.bench import Outcome
from benchmarks.harness.cases import Case
from benchmarks.harness.report import BASELINE, Result
from benchmarks.harness.timing import take_turns
from benchmarks.harness.workers import Worker, WorkerError

GRACE_SECONDS = 20  # for the case that is under way at the time limit
EVERYONE = "every contender"
OUT_OF_TIME = "the suite had reached its time limit"

Barred = dict[str, str]
"""Contenders that have spoilt their worker in this kind of case, and their faults."""


def run_cases(cases: Sequence[Case], workers: Sequence[Worker], deadline: float) -> Iterator[Result]:
    """No case starts after `deadline`, which is by `time.monotonic`."""
    barred: dict[tuple[Worker, str], Barred] = {}
    for case in cases:
        start = time.monotonic()
        outcomes = [Outcome(EVERYONE, fault=OUT_OF_TIME)]
        if start < deadline:
            by_worker = {worker: barred.setdefault((worker, case.kind.name), {}) for worker in workers}
            outcomes = _run_case(case, by_worker, deadline + GRACE_SECONDS)
        yield Result(case.kind.name, case.model.name, case.size, outcomes, time.monotonic() - start)


def _run_case(case: Case, workers: dict[Worker, Barred], deadline: float) -> list[Outcome]:
    for worker, barred in workers.items():
        worker.send("prepare", case, barred)
    outcomes, samplers = {}, {}
    for worker, barred in workers.items():
        for outcome in _prepared(worker, case, barred, deadline):
            name = worker.prefix + outcome.contender
            if outcome.fault is None:
                samplers[name] = functools.partial(_sample, worker, outcome.contender, deadline)
            outcome.rivals = [] if worker.prefix else [*outcome.rivals, BASELINE + name]
            outcome.contender, outcomes[name] = name, outcome
    try:
        for name, samples in take_turns(samplers).items():
            outcomes[name].samples_us = samples
    except WorkerError as error:
        for name in samplers:
            outcomes[name].fault = str(error)
    return list(outcomes.values())


def _prepared(worker: Worker, case: Case, barred: Barred, deadline: float) -> list[Outcome]:
    """After a fatal fault, a new process prepares the others."""
    try:
        while (outcomes := worker.receive(deadline)) and outcomes[-1].is_fatal:
            barred[outcomes[-1].contender] = outcomes[-1].fault
            worker.stop()
            worker.send("prepare", case, barred)
    except WorkerError as error:
        return [Outcome(EVERYONE, fault=str(error))]
    return outcomes + [Outcome(name, fault=fault) for name, fault in barred.items()]


def _sample(worker: Worker, name: str, deadline: float) -> float:
    worker.send("sample", name)
    try:
        return worker.receive(deadline)
    except WorkerError as error:
        raise WorkerError(f"while {worker.prefix}{name} was timed, {error}") from None
