"""Time vLLM's decoding and prefill with our kernels and with its own, for the same random weights."""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

from benchmarks.serving import engine, weights
from benchmarks.shapes import named

CONTENDERS = {"vLLM's own": {}, "gemm_amax": {"quantization": "gemm_amax"}}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the loader of random weights exists only in this process
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    **{"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
}
# Log-probabilities of random weights spread by about 1, and FP8 activations move them by some hundredths.
LARGEST_DIFFERENCE = 0.2

Results = dict[str, dict[str, engine.Measured]]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=weights.NAMES, default=weights.NAMES, metavar="NAME")
    add("--format", choices=weights.SCHEMES, default="mxfp4", help="gpt-oss is MXFP4 in any case")
    add("--share", type=float, default=1.0, help="of each model's blocks and vocabulary (default: all)")
    add("--options", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--start-seconds", type=float, help="engines that take longer to start are left out")
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace, folder: Path, stack: contextlib.ExitStack) -> Results:
    """All engines start at once, which takes longest. Then they are timed one at a time."""
    engines: dict[tuple[str, str], Any] = {}
    for model in named(*arguments.models):
        weights.write_config(model, arguments.format, arguments.share, folder / model.name)
        for contender, options in CONTENDERS.items():
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            settings = (model, arguments.format, str(folder / model.name), arguments.options | options)
            engines[model.name, contender] = (
                pool,
                pool.submit(os.getpid),
                pool.submit(engine.start, *settings),
            )
    wait([started for *_, started in engines.values()], arguments.start_seconds)
    for key, (_, process, started) in list(engines.items()):
        if not started.done():
            os.kill(process.result(), signal.SIGKILL)
        if error := started.exception():
            print(
                f"{', '.join(key)} failed or took too long to start: {error!r}", file=sys.stderr, flush=True
            )
            del engines[key]
    results: Results = {name: {} for name in arguments.models}
    print(f"| Milliseconds | {' | '.join(engine.CASES)} | Methods |\n|---|{'--:|' * len(engine.CASES)}---|")
    for (name, contender), (pool, *_) in engines.items():
        measured = results[name][contender] = pool.submit(engine.measure).result()
        print(
            f"| {name}, {contender} | {_cells(measured.milliseconds)} | {', '.join(measured.methods)} |",
            flush=True,
        )
    return results


def _cells(values: Sequence[float]) -> str:
    return " | ".join(f"{value:.2f}" for value in values)


def compare(results: Results) -> bool:
    """Prints our speed over vLLM's own. Returns whether every model has one."""
    speeds = []
    print(f"\n| Speed | {' | '.join(engine.CASES)} | Log-probabilities differ by |\n|---|{'--:|' * 4}")
    for name, (theirs, ours) in ((name, each.values()) for name, each in results.items() if len(each) == 2):
        pairs = zip(theirs.log_probabilities, ours.log_probabilities, strict=True)
        difference = statistics.fmean(abs(first - second) for first, second in pairs)
        if not difference < LARGEST_DIFFERENCE:
            print(f"| {name}: the outputs disagree |{' |' * len(engine.CASES)} {difference:.3f} |")
            continue
        speeds.append([a / b for a, b in zip(theirs.milliseconds, ours.milliseconds, strict=True)])
        print(f"| {name} | {_cells(speeds[-1])} | {difference:.3f} |")
    if speeds:
        means = [statistics.geometric_mean(column) for column in zip(*speeds, strict=True)]
        print(f"| Geometric mean | {_cells(means)} | |")
    return len(speeds) == len(results)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    if not torch.cuda.is_available():
        sys.exit(f"The benchmark needs a Hopper or Blackwell GPU, and torch {torch.__version__} finds none.")
    os.environ |= ENVIRONMENT
    print(f"{torch.cuda.get_device_name()}, {vars(arguments)}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        is_whole = compare(run(arguments, Path(folder), stack))
    if not is_whole:
        sys.exit("Some models have no comparison, for the reasons above.")


if __name__ == "__main__":
    main()
