"""A few tokens times a large weight, where reading the weight is the limit."""

from collections.abc import Iterator

import torch

from benchmarks import graphs, peers, rotating
from benchmarks.harness import Case, Suite
from benchmarks.operands import FORMATS, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import batch_time

N = K = 8192
PLAIN_MS = (1, 16, 64)
SCALED_MS = (1, 16)
LAPS = 4  # Spreads the cost of launching a graph over more calls.


def cases(device: torch.device) -> Iterator[Case]:
    for format in FORMATS:
        b = random_operand(N, K, format, device)
        weights, floor = rotating.Weights(b, LAPS), graphs.memory_floor(b.stored_bytes, device)
        for m in PLAIN_MS:
            x = torch.randn(m, K, dtype=torch.bfloat16, device=device)
            product = Product(x, b.values)
            others = [weights.humming(x, product, PLAIN_MS), weights.cublas_bf16(x, product), floor]
            yield Case(f"bfloat16 × {format.name}, M = {m}", [weights.gemm(x, product), *others])
        for m in SCALED_MS:
            a = random_operand(m, K, format, device)
            product = Product(a.values, b.values)
            contenders = [weights.gemm(a, product), weights.cublas_bf16(a.values, product), floor]
            yield Case(f"{format.name} × {format.name}, M = {m}", contenders)


SUITE = Suite(
    name="decode",
    title=f"GPU time at N = K = {N}, from CUDA graphs over rotating weights",
    cases=cases,
    timer=batch_time,
    baselines=(peers.CUBLAS_BF16, rotating.HUMMING, graphs.MEMORY_FLOOR),
)
