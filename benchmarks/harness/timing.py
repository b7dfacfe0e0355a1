"""Clocks, which take one sample in microseconds, and the order in which contenders take theirs."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

FEWEST_SAMPLES = 10
CYCLES_PER_SECOND = 2e9  # No card's clock is much faster.
LEAST_HEAD_START = 1e-4  # seconds


@dataclass(frozen=True)
class Batch:
    """A call that does the work of `count`."""

    run: Callable[[], object]
    count: float = 1


Clock = Callable[[Batch, torch.device], float]
"""Each runs the batch twice and times the second. It starts and ends with an idle GPU."""


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _elapsed(batch: Batch, device: torch.device, with_kernels: bool) -> float:
    batch.run()
    _wait(device)
    start = time.perf_counter()
    batch.run()
    if with_kernels:
        _wait(device)
    seconds = time.perf_counter() - start
    _wait(device)
    return 1e6 * seconds / batch.count


def host_time(batch: Batch, device: torch.device) -> float:
    """Until the call returns. The batch must be short enough not to fill the queue of launches."""
    return _elapsed(batch, device, with_kernels=False)


def wall_time(batch: Batch, device: torch.device) -> float:
    return _elapsed(batch, device, with_kernels=True)


def device_time(batch: Batch, device: torch.device) -> float:
    """Between two events. The GPU first spins while the host queues the batch, so they enclose no host time.

    A batch that waits for the GPU pays for the host's work after that wait.
    """
    if device.type != "cuda":
        return wall_time(batch, device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before = time.perf_counter()
    batch.run()
    head_start = LEAST_HEAD_START + 1.5 * (time.perf_counter() - before)
    torch.cuda._sleep(int(head_start * CYCLES_PER_SECOND))
    start.record()
    batch.run()
    end.record()
    _wait(device)
    return 1e3 * start.elapsed_time(end) / batch.count


def turns(names: Sequence[str], fewest: int = FEWEST_SAMPLES) -> Iterator[str]:
    """At least `fewest` rounds in which everyone runs once, and takes each place in the order equally often.

    Clocks sag as a card reaches its power limit, so a time depends on its place and on who ran just before.
    In this order, a Williams design, everyone also follows each of the others equally often.
    """
    count = len(names)
    offsets = [(place + 1) // 2 if place % 2 else -place // 2 for place in range(count)]  # 0, 1, -1, 2, ...
    rounds = [[names[(first + offset) % count] for offset in offsets] for first in range(count)]
    if count % 2:  # An odd count is balanced only with its mirror image.
        rounds += [each[::-1] for each in rounds]
    for each in rounds * math.ceil(fewest / max(len(rounds), 1)):
        yield from each


def take_turns(samplers: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Everyone's samples, after a round that brings the card up to its working clocks."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for sample in samplers.values():
        sample()
    for name in turns(list(samplers)):
        samples[name].append(samplers[name]())
    return samples


def temporary_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that the call has allocated at one time. A graph's replay allocates nothing."""
    if device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before
