"""Products as a model runs them: from a CUDA graph, each on a weight that is not in L2."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from benchmarks.harness.timing import Batch

Weight = TypeVar("Weight")

L2_MULTIPLE = 4
FEW_ROWS = 64
FEWEST_SHORT_CALLS = 8  # Spreads the cost of launching a graph.


def copies_needed(nbytes: float, device: torch.device) -> int:
    """So many that each copy of a weight has left L2 before its next turn."""
    if device.type != "cuda":
        return 2
    return math.ceil(L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size / nbytes)


def copies(make: Callable[[], Weight], nbytes: int, device: torch.device) -> list[Weight]:
    return [make() for _ in range(copies_needed(nbytes, device))]


@functools.cache
def _scratch(device: torch.device) -> torch.Tensor:
    return torch.zeros(1024, device=device)


def torch_kernel(device: torch.device) -> None:
    """Stands for the norm or the activation before a product, which keeps it from overlapping the last."""
    _scratch(device).add_(1)


def replay(
    call: Callable[[Weight], object], weights: Sequence[Weight], device: torch.device, rows: int
) -> Batch:
    """Calls on each weight in turn, from a graph. Gives the last result, so the checks see what is timed."""
    is_short = rows <= FEW_ROWS and device.type == "cuda"
    sequence = list(weights) * (math.ceil(FEWEST_SHORT_CALLS / len(weights)) if is_short else 1)

    def run_all() -> object:
        for weight in sequence[:-1]:
            call(weight)
        return call(sequence[-1])

    return Batch(captured(run_all, device), len(sequence))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def captured(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Unlike `torch.cuda.graph`, this does not empty the allocator's cache, since that is slow."""
    if device.type != "cuda":
        return work
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        work()  # What a first call on any weight prepares must stay out of the graph.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            result = work()
        finally:
            graph.capture_end()

    # A graph holds only addresses. `work` holds the tensors there.
    def run(_alive: object = work) -> object:
        graph.replay()
        return result

    return run
