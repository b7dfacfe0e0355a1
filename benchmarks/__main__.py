"""Check each contender's result, time it beside its rivals, and write tables and JSON."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks.harness.cases import OURS, PEERS, TORCH
from benchmarks.harness.report import BASELINE, Report
from benchmarks.harness.runner import run_cases
from benchmarks.harness.workers import Worker, WorkerError
from benchmarks.shapes import MODELS, named
from benchmarks.suites import SUITES

HERE = Path(__file__).resolve().parent
START_SECONDS = 120


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, [model.name for model in MODELS]
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    add("--baseline", type=Path, metavar="PATH", help="another checkout of the library, to compare with")
    add("--peers", nargs="+", choices=PEERS, default=[], help="peers that compile kernels for each shape")
    add("--compile", action="store_true", help="also time the models under torch.compile")
    add("--models", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--seconds", type=float, help="each suite's time limit (default: about a minute)")
    add("--out", type=Path, default=HERE / "results", metavar="DIR", help="default: benchmarks/results")
    arguments = parser.parse_args(argv)
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"no suite named {name!r}; choose from {', '.join(SUITES)}")
    if arguments.baseline and not (arguments.baseline / "gemm_amax").is_dir():
        parser.error(f"--baseline: {arguments.baseline} has no gemm_amax folder")
    return arguments


def _run_suites(arguments: argparse.Namespace, workers: Sequence[Worker], report: Report) -> int:
    """Time that a suite leaves goes to the next."""
    deadline, faults = 0.0, 0
    for suite in (SUITES[name] for name in arguments.suites or SUITES):
        start = time.monotonic()
        deadline = max(deadline, start) + (arguments.seconds or suite.seconds)
        cases = suite.cases(named(*arguments.models), arguments.compile)
        for result in tqdm(run_cases(cases, workers, deadline), suite.name, len(cases), disable=None):
            report.add(suite.name, suite.title, result)
            # An older checkout may lack a feature. The report lists that too.
            faults += sum(
                bool(each.fault) for each in result.outcomes if not each.contender.startswith(BASELINE)
            )
        print(report.texts.get(suite.name, f"{suite.name} has none of these models."), flush=True)
        print(f"{suite.name} took {time.monotonic() - start:.0f} s.\n", file=sys.stderr, flush=True)
    return faults


def run(arguments: argparse.Namespace, device: torch.device) -> int:
    """Returns how many times a contender was not timed."""
    workers = [Worker(HERE.parent, device, (OURS, TORCH))]
    if arguments.baseline:
        workers.append(Worker(arguments.baseline, device, (OURS,), BASELINE))
    if arguments.peers:
        workers.append(Worker(HERE.parent, device, arguments.peers))
    try:
        for worker in workers:
            worker.send("describe", device)
        machine, *_ = [worker.receive(time.monotonic() + START_SECONDS) for worker in workers]
        return _run_suites(arguments, workers, Report(arguments.out, machine))
    finally:
        for worker in workers:
            worker.close()


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if not torch.cuda.is_available():
        sys.exit(f"The benchmarks need a Hopper or Blackwell GPU, and torch {torch.__version__} finds none.")
    try:
        faults = run(arguments, torch.device("cuda", 0))
    except WorkerError as error:
        sys.exit(f"A worker could not start: {error}.")
    if faults:
        sys.exit(f"{faults} timing(s) are missing. The report says why.")


if __name__ == "__main__":
    main()
