"""Large products, where the tensor cores are the limit."""

import itertools
from collections.abc import Iterator

import torch

from benchmarks import ours, peers
from benchmarks.harness import Case, Suite
from benchmarks.operands import FORMATS, MXFP4, MXFP8, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import device_time

SIZES = ((1024, 8192, 8192), (4096, 4096, 4096), (8192, 8192, 8192))
BLACKWELL = ((10, 0), (10, 3))


def cases(device: torch.device) -> Iterator[Case]:
    entries = [ours.wrapper, peers.cublas_bf16, peers.composed]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) in BLACKWELL:
        entries += [peers.cublaslt_block_scaled, peers.cudnn_frontend]
    for (m, n, k), format in itertools.product(SIZES, FORMATS):
        a, b = random_operand(m, k, format, device), random_operand(n, k, format, device)
        product = Product(a.values, b.values)
        contenders = [entry(a, b, product) for entry in entries]
        if format in (MXFP8, MXFP4):
            contenders.insert(1, ours.fast(a, b, product))
        if format == MXFP8:
            contenders.append(peers.per_tensor_fp8(a, b, peers.PER_TENSOR_FP8))
        yield Case(f"{format.name} {m}×{n}×{k}", contenders)


SUITE = Suite(
    name="gemm",
    title="GPU time for M×N×K, bfloat16 C, cold L2",
    cases=cases,
    timer=device_time,
    baselines=(peers.CUBLAS_BF16, peers.COMPOSED, peers.CUBLASLT, peers.CUDNN_FRONTEND),
)
