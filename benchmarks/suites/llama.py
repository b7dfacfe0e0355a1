"""Llama-3-8B's projections from one token to a long prompt, exact, with both operands block-scaled."""

import functools
import itertools
from collections.abc import Iterator

import torch

from benchmarks import peers, rotating
from benchmarks.harness import Case, Suite
from benchmarks.operands import FORMATS, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import batch_time

SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # QKV, output, gate and up, down
MS = tuple(2**power for power in range(14))


def cases(device: torch.device) -> Iterator[Case]:
    for (n, k), format in itertools.product(SHAPES, FORMATS):
        tokens, b = random_operand(max(MS), k, format, device), random_operand(n, k, format, device)
        weights = rotating.Weights(b)
        for m in MS:
            a = tokens.first_rows(m)
            product = Product(a.values, b.values)
            others = [weights.composed(a, product), weights.cublas_bf16(a.values, product)]
            yield Case(f"{format.name} {n}×{k}", [weights.gemm(a, product), *others], m)


SUITE = Suite(
    name="llama",
    title="GPU time for Llama-3-8B's projections (N×K), from CUDA graphs over rotating weights",
    cases=cases,
    timer=functools.partial(batch_time, rotations=2),
    baselines=(peers.COMPOSED, peers.CUBLAS_BF16),
)
