"""A model's projections as one contender: all of them from one graph, over rotating copies of the weights."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import graphs, humming_layers, linears
from benchmarks.harness import Absent, Contender
from benchmarks.linears import Recipe
from benchmarks.operands import Format, Operand, random_operand
from benchmarks.oracle import Product

Layer = Callable[[Tensor], Tensor]

# What a row's relative error may be beyond bfloat16's rounding.
FAST_SLACK = 5e-3
HUMMING_SLACK = 5e-3  # Where it splits K, it adds the parts in bfloat16.
HUMMING_FP8_SLACK = 4e-2  # It is held to the input as given, whose cast to e4m3 costs 2.7e-2.

FEW_ROWS = 64
FEW_ROWS_LAPS = 4  # Spreads the cost of launching a graph over more calls.


@dataclass(frozen=True)
class Humming:
    weights: Format
    fp8: bool = False


Entry = Recipe | Humming


class Projections:
    """The weights in the form that each contender reads, prepared once for every M."""

    def __init__(self, shapes: Sequence[tuple[int, int]], ms: Sequence[int], device: torch.device) -> None:
        self.shapes, self.device, self._ms = shapes, device, ms
        dense = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
        nbytes = sum(weight.nbytes for weight in dense)
        self.dense = graphs.copies(lambda: [weight.clone() for weight in dense], nbytes, device)
        self._stored: dict[Format, list[list[Operand]]] = {}
        self._layers: dict[Entry, list[list[Layer]]] = {}

    def stored(self, format: Format) -> list[list[Operand]]:
        """For each copy, each projection's weight."""
        if format not in self._stored:
            weights = [random_operand(n, k, format, self.device) for n, k in self.shapes]
            nbytes = sum(weight.stored_bytes for weight in weights)
            self._stored[format] = graphs.copies(lambda: [w.clone() for w in weights], nbytes, self.device)
        return self._stored[format]

    def layers(self, entry: Entry) -> list[list[Layer]]:
        """For each copy, each projection's layer."""
        if entry not in self._layers:
            copies = self.stored(entry.weights)
            self._layers[entry] = [[self._layer(entry, weight) for weight in copy] for copy in copies]
        return self._layers[entry]

    def _layer(self, entry: Entry, weight: Operand) -> Layer:
        if isinstance(entry, Recipe):
            return entry.layer(weight)
        return humming_layers.Tuned(weight, self._ms, entry.fp8)

    def compile_humming(self, entries: Iterable[Entry]) -> None:
        """Only to save time. What fails here fails again in its contender's first run, and is reported."""
        layers: list[Layer] = []
        for entry in entries:
            if isinstance(entry, Humming):
                with contextlib.suppress(Exception):
                    layers += self.layers(entry)[0]
        humming_layers.compile_ahead(layer for layer in layers if isinstance(layer, humming_layers.Tuned))


class Inputs:
    """M rows of bfloat16 for each projection, and the contenders that multiply them."""

    def __init__(self, projections: Projections, m: int) -> None:
        self._projections, device = projections, projections.device
        self._xs = [torch.randn(m, k, dtype=torch.bfloat16, device=device) for _, k in projections.shapes]
        self._laps = FEW_ROWS_LAPS if m <= FEW_ROWS else 1
        self._products: dict[tuple[Format, Format | None], list[Product]] = {}

    def cublas_bf16(self, name: str) -> Contender:
        """On weights that were never quantized, as in the layers that ours replace."""
        copies = self._projections.dense
        layers = [[functools.partial(functional.linear, weight=weight) for weight in copy] for copy in copies]
        products = [Product(x, weight) for x, weight in zip(self._xs, copies[0], strict=True)]
        return self._contender(name, layers.__getitem__, len(copies), products, slack=0.0)

    def contender(self, name: str, entry: Entry) -> Contender | Absent:
        if isinstance(entry, Recipe):
            activations, slack = entry.activations, FAST_SLACK if entry.precision == "fast" else 0.0
        elif reason := humming_layers.why_absent():
            return Absent(name, reason)
        else:
            activations, slack = None, HUMMING_FP8_SLACK if entry.fp8 else HUMMING_SLACK
        projections, products = self._projections, self._expected(entry.weights, activations)
        copies = len(projections.stored(entry.weights))
        # Building the layers waits for the first run, where a failure counts against this contender alone.
        return self._contender(name, lambda copy: projections.layers(entry)[copy], copies, products, slack)

    def _expected(self, format: Format, activations: Format | None) -> list[Product]:
        if (format, activations) not in self._products:
            pairs = zip(self._xs, self._projections.stored(format)[0], strict=True)
            products = [Product(linears.rounded(x, activations), weight.values) for x, weight in pairs]
            self._products[format, activations] = products
        return self._products[format, activations]

    def _contender(
        self,
        name: str,
        layers: Callable[[int], Sequence[Layer]],
        copies: int,
        products: Sequence[Product],
        slack: float,
    ) -> Contender:
        def project(copy: int) -> list[Tensor]:
            return [layer(x) for layer, x in zip(layers(copy), self._xs, strict=True)]

        def check(outputs: Sequence[Tensor]) -> None:
            for product, output in zip(products, outputs, strict=True):
                product.check_c(output, slack)

        run = graphs.replay(project, range(copies), self._projections.device, self._laps)
        return Contender(name, run, check)
