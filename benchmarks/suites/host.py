"""What a warm call costs the CPU, at a size that leaves the GPU next to nothing to do."""

from collections.abc import Iterator

import torch

from benchmarks import ours, peers
from benchmarks.harness import Case, Suite
from benchmarks.operands import MXFP8, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import host_time

SIZE = 128


def cases(device: torch.device) -> Iterator[Case]:
    a, b = (random_operand(SIZE, SIZE, MXFP8, device) for _ in range(2))
    product = Product(a.values, b.values)
    contenders = [
        ours.execute(a, b, product),
        ours.execute(a, b, product, dlpack=False),
        ours.wrapper(a, b, product),
        peers.per_tensor_fp8(a, b),
    ]
    yield Case(f"{MXFP8.name} {SIZE}×{SIZE}×{SIZE}", contenders)


SUITE = Suite(
    name="host",
    title="Host time for a warm call",
    cases=cases,
    timer=host_time,
    baselines=(peers.SCALED_MM,),
)
