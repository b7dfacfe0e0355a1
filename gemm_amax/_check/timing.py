"""The median time of a call, in µs. On a GPU it is the GPU's alone, with no operand left in L2."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_SAMPLES = 15
_L2_MULTIPLE = 4


def microseconds(call: Callable[[], Any], device: torch.device) -> float:
    call()  # What a first call prepares must stay out of a graph.
    sample = _from_a_graph(call, device) if device.type == "cuda" else lambda: _on_the_host(call)
    return statistics.median(sample() for _ in range(_SAMPLES))


def _on_the_host(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return 1e6 * (time.perf_counter() - start)


def _from_a_graph(call: Callable[[], Any], device: torch.device) -> Callable[[], float]:
    """Reading other data empties L2, and keeps the GPU busy while the host launches the graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    other_data = torch.zeros(
        _L2_MULTIPLE * torch.cuda.get_device_properties(device).L2_cache_size // 4, device=device
    )

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        other_data.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    return sample
