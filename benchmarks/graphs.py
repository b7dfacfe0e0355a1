"""Small products as a model runs them: back to back from a CUDA graph, each on a weight that is not in L2."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from benchmarks.harness import Contender, WrongResultError
from benchmarks.timing import Batch, Call, l2_bytes

Weight = TypeVar("Weight")

MEMORY_FLOOR = "memory floor"
L2_MULTIPLE = 4
FEWEST_COPIES = 2
WEIGHTS_PER_COPY = 32  # A copy reaches its full rate only when it is long.
LONG_COPY_BYTES = 2**32  # Large weights get there in fewer, and 32 of them might not fit.


def copies_needed(nbytes: int, device: torch.device) -> int:
    """So many that each copy of a weight has left L2 before its next turn."""
    total = L2_MULTIPLE * l2_bytes() if device.type == "cuda" else 0
    return max(FEWEST_COPIES, math.ceil(total / nbytes))


def copies(make: Callable[[], Weight], nbytes: int, device: torch.device) -> list[Weight]:
    return [make() for _ in range(copies_needed(nbytes, device))]


def replay(
    call: Callable[[Weight], object], weights: Sequence[Weight], device: torch.device, laps: int = 1
) -> Batch:
    """Calls on each weight in turn, from a graph. Gives the last result, so the checks see what is timed."""

    def run_all() -> object:
        for weight in (list(weights) * laps)[:-1]:
            call(weight)
        return call(weights[-1])

    if device.type != "cuda":
        return Batch(run_all, laps * len(weights))

    # Capturing waits for the first run, where a failure counts against this contender alone.
    captured = functools.cache(lambda: _capture(run_all))

    def run() -> object:
        graph, result = captured()
        graph.replay()
        return result

    return Batch(run, laps * len(weights))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(work: Call) -> tuple[torch.cuda.CUDAGraph, object]:
    """Unlike `torch.cuda.graph`, this empties the allocator's cache only when it must, since that is slow."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        work()  # What a first call on any weight prepares must stay out of the graph.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph, result


def memory_floor(nbytes: int, device: torch.device) -> Contender:
    """The time that `nbytes` take at the rate of a long copy, counting what that reads and what it writes."""
    count = min(WEIGHTS_PER_COPY, math.ceil(LONG_COPY_BYTES / nbytes))
    source = torch.randint(255, (count * nbytes // 2,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)

    def check(copied: torch.Tensor) -> None:
        if not torch.equal(copied, source):
            raise WrongResultError("the copy differs from its source")
        copied.fill_(255)

    return Contender(MEMORY_FLOOR, Batch(lambda: target.copy_(source), count), check)
