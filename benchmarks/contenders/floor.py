"""The least time in which the card's memory can move a contender's bytes."""

import functools
from collections.abc import Callable

import torch

from benchmarks.contenders import oracle
from benchmarks.harness.cases import TORCH, Contender, Trial
from benchmarks.harness.timing import Batch

LONG_COPY_BYTES = 2**30  # A copy reaches its full rate only when it is long.


def name(variant: str) -> str:
    return f"the floor, {variant}"


def contender(variant: str, nbytes: Callable[[], int], device: torch.device) -> Contender:
    """The time that `nbytes` take at the rate of a long copy, counting what that reads and what it writes."""

    def make() -> Trial:
        length = LONG_COPY_BYTES if device.type == "cuda" else 1024
        source = torch.randint(255, (length,), dtype=torch.uint8, device=device)
        batch = Batch(functools.partial(torch.empty_like(source).copy_, source), 2 * length / nbytes())
        return Trial(batch, lambda copy: oracle.check_bytes("copies", copy, source))

    return Contender(name(variant), make, source=TORCH)
