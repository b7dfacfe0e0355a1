"""Blackwell's kernel for few rows of a plain input, which Hopper can run too, beside Hopper's own."""

from collections.abc import Iterator

import torch

from benchmarks import ours, rotating
from benchmarks.harness import Case, Suite
from benchmarks.operands import FORMATS, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import batch_time

SHAPES = [(4096, 4096), (28672, 4096), (4096, 14336)]
MS = (1, 8, 16)


def cases(device: torch.device) -> Iterator[Case]:
    for format in FORMATS:
        for n, k in SHAPES:
            b = random_operand(n, k, format, device)
            weights = rotating.Weights(b)
            for m in MS:
                x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
                product = Product(x, b.values)
                makers = (weights.portable, weights.gemm, weights.portable_layer, weights.layer)
                contenders = [make(x, product) for make in makers]
                yield Case(f"bfloat16 × {format.name}, {m}×{n}×{k}", contenders)


SUITE = Suite(
    name="portable",
    title="GPU time of the kernel on mma.sync alone, from CUDA graphs over rotating weights",
    cases=cases,
    timer=batch_time,
    baselines=(ours.GEMM, rotating.LAYER),
)
