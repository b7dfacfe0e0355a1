"""Timers. Each takes warm calls by name and gives their samples in microseconds."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]
Timer = Callable[[Mapping[str, Call]], dict[str, list[float]]]

ROTATIONS = 8
DEVICE_CALLS_PER_TURN = 5
HOST_CALLS_PER_TURN = 50  # Few enough that the launch queue never fills and blocks the host.
HOST_ROTATIONS = 20
FEWEST_SAMPLES = 16
HEAD_START_CYCLES = (2**20, 2**22, 2**24, 2**26, 2**28)  # From about 0.5 ms to 150 ms.


@dataclass(frozen=True)
class Batch:
    """A call that does the work of `count`."""

    run: Call
    count: int

    def __call__(self) -> object:
        return self.run()


def _count(call: Call) -> int:
    return call.count if isinstance(call, Batch) else 1


def l2_bytes() -> int:
    return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size


def turns(names: Sequence[str], rotations: int) -> Iterator[str]:
    """Rounds in which everyone runs once, and takes each place in the order `rotations` times.

    Clocks sag as a card reaches its power limit, so a time depends on its place and on who ran just before.
    In this order, a Williams design, everyone also follows each of the others equally often.
    """
    count = len(names)
    offsets = [(place + 1) // 2 if place % 2 else -place // 2 for place in range(count)]  # 0, 1, -1, 2, ...
    for _ in range(rotations):
        for first in range(count):
            yield from (names[(first + offset) % count] for offset in offsets)
        offsets.reverse()  # An odd count is balanced only with its mirror image.


def device_time(calls: Mapping[str, Call]) -> dict[str, list[float]]:
    """GPU time of single calls, each starting with a cold L2 cache."""
    evictor = torch.empty(4 * l2_bytes(), dtype=torch.uint8, device="cuda")
    for name in turns(list(calls), rotations=2):  # Brings the card up to its working clocks.
        _enqueue_between_events(name, calls[name], evictor.zero_)

    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for name in turns(list(calls), ROTATIONS):
        for _ in range(DEVICE_CALLS_PER_TURN):
            events[name].append(_enqueue_between_events(name, calls[name], evictor.zero_))
    torch.cuda.synchronize()
    return {name: [1e3 * start.elapsed_time(end) for start, end in pairs] for name, pairs in events.items()}


def batch_time(calls: Mapping[str, Call], rotations: int = ROTATIONS) -> dict[str, list[float]]:
    """GPU time for one of a batch's calls. Each sample follows an untimed run of the same batch."""
    events = [
        (name, *_enqueue_between_events(name, calls[name], calls[name]))
        for name in turns(list(calls), rotations)
    ]
    torch.cuda.synchronize()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name, start, end in events:
        samples[name].append(1e3 * start.elapsed_time(end) / _count(calls[name]))
    return samples


def brief_batch_time(calls: Mapping[str, Call]) -> dict[str, list[float]]:
    """For many contenders, since a rotation gives each as many samples as there are contenders."""
    return batch_time(calls, rotations=math.ceil(FEWEST_SAMPLES / max(len(calls), 1)))


def _enqueue_between_events(name: str, call: Call, before: Call) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    """Events around `call` that enclose no host time.

    That holds if the GPU has yet to reach the first event when the second is queued. If it has, the
    sample is taken again, behind a spin on the GPU that lets the host get ahead.
    """
    for cycles in (0, *HEAD_START_CYCLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if cycles:
            torch.cuda._sleep(cycles)
        before()
        start.record()
        call()
        end.record()
        if not start.query():
            return start, end
    raise RuntimeError(f"{name} waits for the GPU, so its device time cannot be told from its host time")


def host_time(
    calls: Mapping[str, Call], calls_per_turn: int = HOST_CALLS_PER_TURN, rotations: int = HOST_ROTATIONS
) -> dict[str, list[float]]:
    """Time until a call returns, without waiting for its kernels. A sample is the mean of one turn."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(list(calls), rotations):
        call = calls[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls_per_turn):
            call()
        samples[name].append(1e6 * (time.perf_counter() - start) / calls_per_turn)
    torch.cuda.synchronize()
    return samples


def wall_time(calls: Mapping[str, Call], rotations: int = ROTATIONS) -> dict[str, list[float]]:
    """Time for one of a batch's calls, from an idle GPU until it is idle again."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(list(calls), rotations):
        torch.cuda.synchronize()
        start = time.perf_counter()
        calls[name]()
        torch.cuda.synchronize()
        samples[name].append(1e6 * (time.perf_counter() - start) / _count(calls[name]))
    return samples
