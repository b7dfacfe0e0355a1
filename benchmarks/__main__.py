"""Check each contender's result, time it beside the others, and write a table, JSON and a plot."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.harness import Row, Suite, run_case
from benchmarks.suites import SUITES


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent / "results",
        metavar="DIR",
        help="where the reports go (default: benchmarks/results)",
    )
    arguments = parser.parse_args(argv)
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"no suite named {name!r}; choose from {', '.join(SUITES)}")
    return arguments


def run_suite(suite: Suite, device: torch.device) -> list[Row]:
    rows = []
    for case in suite.cases(device):
        size = f", M = {case.m}" if case.m else ""
        print(f"{suite.name}: {case.name}{size}", file=sys.stderr, flush=True)
        rows += run_case(case, suite)
        del case  # Or its tensors would stay while the next case's are made.
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if not torch.cuda.is_available():
        sys.exit(f"The benchmarks need a Hopper or Blackwell GPU, and torch {torch.__version__} finds none.")
    arguments.out.mkdir(parents=True, exist_ok=True)

    device = torch.device("cuda", torch.cuda.current_device())
    environment = report.describe_environment(device)
    refused = 0
    for name in arguments.suites or SUITES:
        suite = SUITES[name]
        rows = run_suite(suite, device)
        print(report.write(suite, rows, environment, arguments.out), flush=True)
        refused += sum(row.status == "refused" for row in rows)
    if refused:
        sys.exit(f"{refused} contender(s) failed or gave a wrong result, and were not timed.")


if __name__ == "__main__":
    main()
