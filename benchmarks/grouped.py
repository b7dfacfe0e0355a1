"""Both grouped products of a layer as one contender, from one graph over a rotation of routings."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import gemm_amax
from benchmarks import graphs, humming_layers, linears, ours, peers, routings
from benchmarks.harness import Absent, Contender
from benchmarks.mixtures import Experts
from benchmarks.operands import MXFP8, Format
from benchmarks.oracle import GroupedProduct
from benchmarks.projections import FAST_SLACK, FEW_ROWS, FEW_ROWS_LAPS, HUMMING_FP8_SLACK, HUMMING_SLACK

EXACT = "grouped_gemm"
FAST = "grouped_gemm, fast"
HUMMING = "humming"
HUMMING_FP8 = "humming, FP8"

Check = Callable[[GroupedProduct, Any], None]


class Weights:
    """The experts in the form that each contender reads, prepared once for every number of tokens."""

    def __init__(self, experts: Experts, all_tokens: Sequence[int]) -> None:
        self.experts = experts
        self.tensors = [ours.as_tensor(weight) for weight in experts.weights]
        self._ms = sorted({tokens * experts.shape.top for tokens in all_tokens})
        self._humming: dict[bool, list[humming_layers.Tuned]] = {}

    def humming(self, fp8: bool) -> list[humming_layers.Tuned]:
        if fp8 not in self._humming:
            self._humming[fp8] = [humming_layers.Tuned(w, self._ms, fp8) for w in self.experts.weights]
        return self._humming[fp8]

    def compile_humming(self, fp8_modes: Sequence[bool]) -> None:
        """Only to save time. What fails here fails again in its contender's first run, and is reported."""
        layers = []
        for fp8 in fp8_modes:
            with contextlib.suppress(Exception):
                layers += self.humming(fp8)
        humming_layers.compile_ahead(layers)


class Rows:
    """Sorted rows of bfloat16 for each product, and the contenders that multiply them."""

    def __init__(self, weights: Weights, index: Tensor) -> None:
        self._weights, experts = weights, weights.experts
        self._xs = [w.values.new_empty(index.numel(), w.values.shape[-1]).normal_() for w in experts.weights]
        rotation = routings.rotation(experts, index)
        sizes = [each.flatten().bincount(minlength=experts.shape.experts) for each in rotation]
        self._ends = [each.cumsum(0, dtype=torch.int32) for each in sizes]
        self._last_sizes = sizes[-1].tolist()
        self._laps = FEW_ROWS_LAPS if len(index) <= FEW_ROWS else 1
        self._products: dict[Format | None, list[GroupedProduct]] = {}

    def exact(self) -> Contender:
        check = GroupedProduct.check_c_and_amax
        return self._contender(EXACT, self._both(gemm_amax.grouped_gemm, self._weights.tensors), check)

    def fast(self) -> Contender:
        """With the quantizer, as humming's FP8 mode is with its cast."""

        def multiply(x: Tensor, weight: gemm_amax.BlockScaledTensor, ends: Tensor) -> object:
            return gemm_amax.grouped_gemm(gemm_amax.quantize(x, "mxfp8"), weight, ends, precision="fast")

        check = functools.partial(GroupedProduct.check_c_and_amax, slack=FAST_SLACK)
        return self._contender(FAST, self._both(multiply, self._weights.tensors), check, MXFP8)

    def grouped_mm(self) -> Contender | Absent:
        """The same values, decoded beforehand. No amax."""
        if reason := peers.why_no_grouped_mm():
            return Absent(peers.GROUPED_MM, reason)
        decoded = [weight.values.mT for weight in self._weights.experts.weights]
        both = self._both(lambda x, weight, ends: functional.grouped_mm(x, weight, offs=ends), decoded)
        return self._contender(peers.GROUPED_MM, both, GroupedProduct.check_c)

    def humming(self, fp8: bool) -> Contender | Absent:
        """With its own repacked weights and the kernels that its heuristic picks. No amax."""
        name, slack = (HUMMING_FP8, HUMMING_FP8_SLACK) if fp8 else (HUMMING, HUMMING_SLACK)
        if reason := humming_layers.why_absent():
            return Absent(name, reason)
        bounds = [functional.pad(ends, (1, 0)) for ends in self._ends]

        # Repacking waits for the first run, where a failure counts against this contender alone.
        def both(turn: int) -> list[Any]:
            pairs = zip(self._weights.humming(fp8), self._xs, strict=True)
            return [layer.grouped(x, bounds[turn]) for layer, x in pairs]

        return self._contender(name, both, functools.partial(GroupedProduct.check_c, slack=slack))

    def _both(self, multiply: Callable[..., object], weights: Sequence[Any]) -> Callable[[int], list[Any]]:
        pairs = list(zip(self._xs, weights, strict=True))
        return lambda turn: [multiply(x, weight, self._ends[turn]) for x, weight in pairs]

    def _expected(self, activations: Format | None) -> list[GroupedProduct]:
        """Under the last routing, whose results a replay gives."""
        if activations not in self._products:
            self._products[activations] = [
                GroupedProduct(linears.rounded(x, activations), weight.values, self._last_sizes)
                for x, weight in zip(self._xs, self._weights.experts.weights, strict=True)
            ]
        return self._products[activations]

    def _contender(
        self, name: str, both: Callable[[int], list[Any]], check: Check, activations: Format | None = None
    ) -> Contender:
        def check_both(results: Sequence[Any]) -> None:
            for product, result in zip(self._expected(activations), results, strict=True):
                check(product, result)

        run = graphs.replay(both, range(len(self._ends)), self._weights.experts.device, self._laps)
        return Contender(name, run, check_both)
