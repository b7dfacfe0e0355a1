"""The contenders that multiply by a block-scaled weight, each over its own rotating copies of it."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

import gemm_amax
from benchmarks import graphs, ours, peers
from benchmarks.harness import Absent, Contender
from benchmarks.operands import Operand
from benchmarks.oracle import Product

HUMMING = "humming-kernels"


class Weights:
    """One weight in the form that each contender reads, prepared once for every M."""

    def __init__(self, weight: Operand, laps: int = 1) -> None:
        device = weight.values.device
        self._replay = functools.partial(graphs.replay, device=device, laps=laps)
        self._stored = stored = graphs.copies(weight.clone, weight.stored_bytes, device)
        self._tensors = [ours.as_tensor(copy) for copy in self._stored]
        self._decoded = graphs.copies(weight.values.clone, weight.values.nbytes, device)
        self._humming_layers = functools.cache(lambda: [_humming_layer(copy) for copy in stored])

    def gemm(self, a: Operand | torch.Tensor, product: Product) -> Contender:
        left = ours.as_tensor(a) if isinstance(a, Operand) else a
        run = self._replay(lambda b: gemm_amax.gemm(left, b), self._tensors)
        return Contender(ours.GEMM, run, product.check_c_and_amax)

    def cublas_bf16(self, a: torch.Tensor, product: Product) -> Contender:
        """The same values, decoded beforehand. No amax."""
        run = self._replay(lambda b: torch.mm(a, b.T), self._decoded)
        return Contender(peers.CUBLAS_BF16, run, product.check_c)

    def composed(self, a: Operand, product: Product) -> Contender | Absent:
        runs = []
        for b in self._stored:
            entry = peers.composed(a, b, product)
            if isinstance(entry, Absent):
                return entry
            runs.append(entry.run)
        return Contender(peers.COMPOSED, self._replay(lambda run: run(), runs), product.check_c_and_amax)

    def humming(self, a: torch.Tensor, product: Product, all_ms: Sequence[int]) -> Contender | Absent:
        """With its own repacked weight and the kernel that its heuristic picks. No amax."""
        try:
            import humming.layer  # noqa: F401
        except ImportError as error:
            return Absent(HUMMING, str(error))

        # Repacking waits for the first run, where a failure counts against this contender alone.
        layers = self._humming_layers
        tuning: Callable[[], str] = functools.cache(lambda: _humming_tuning(layers()[0], all_ms))
        run = self._replay(lambda copy: layers()[copy](a, tuning_config=tuning()), range(len(self._stored)))
        return Contender(HUMMING, run, product.check_c)


def _humming_layer(weight: Operand) -> Any:
    from humming.layer import HummingLayer

    format, (n, k) = weight.format, weight.values.shape
    config = {
        "dtype": "float4e2m1" if format.is_fp4 else "float8e4m3",
        "scale_dtype": "float8e8m0" if format.scale_dtype == torch.float8_e8m0fnu else "float8e4m3",
        "group_size": format.block,
    }
    with weight.values.device:
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16)
    layer.weight.view(torch.uint8).copy_(weight.element_bytes)
    layer.weight_scale.view(torch.uint8).copy_(weight.plain_scale_bytes)
    layer.transform()
    return layer


def _humming_tuning(layer: Any, ms: Sequence[int]) -> str:
    """Its choices for these M alone, which it compiles side by side. Unasked, it compiles for every M."""
    from humming.tune import get_heuristics_config

    return json.dumps([[m - 1, m, get_heuristics_config(layer.humming_config, shape_m=m)] for m in ms])
