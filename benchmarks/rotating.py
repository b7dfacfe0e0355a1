"""The contenders that multiply by a block-scaled weight, each over its own rotating copies of it."""

import functools

import torch

import gemm_amax
from benchmarks import graphs, humming_layers, ours, peers
from benchmarks.harness import Absent, Contender
from benchmarks.operands import Operand
from benchmarks.oracle import Product
from gemm_amax import _routes
from gemm_amax._core.problem import GemmProblem
from gemm_amax._routes import narrow
from gemm_amax.nn import BlockScaledLinear

HUMMING = "humming-kernels"
PORTABLE = "gemm on mma.sync alone"
LAYER, PORTABLE_LAYER = "a layer", "a layer on mma.sync alone"


class Weights:
    """One weight in the form that each contender reads, prepared once for every M."""

    def __init__(self, weight: Operand, laps: int = 1) -> None:
        device = weight.values.device
        self._replay = functools.partial(graphs.replay, device=device, laps=laps)
        self._stored = stored = graphs.copies(weight.clone, weight.stored_bytes, device)
        self._tensors = [ours.as_tensor(copy) for copy in self._stored]
        self._decoded = graphs.copies(weight.values.clone, weight.values.nbytes, device)
        self._humming_layers = functools.cache(lambda ms: [humming_layers.Tuned(copy, ms) for copy in stored])

    def gemm(self, a: Operand | torch.Tensor, product: Product) -> Contender:
        left = ours.as_tensor(a) if isinstance(a, Operand) else a
        run = self._replay(lambda b: gemm_amax.gemm(left, b), self._tensors)
        return Contender(ours.GEMM, run, product.check_c_and_amax)

    def portable(self, a: torch.Tensor, product: Product) -> Contender:
        """No public call asks Hopper for this kernel."""

        def call(b: gemm_amax.BlockScaledTensor) -> object:
            with _routes.replaced("sm_90a", GemmProblem, lambda kind, _: list(narrow.on_mma_sync(kind))):
                return gemm_amax.gemm(a, b)

        return Contender(PORTABLE, self._replay(call, self._tensors), product.check_c_and_amax)

    def layer(self, x: torch.Tensor, product: Product) -> Contender:
        layers = list(map(BlockScaledLinear, self._tensors))
        return Contender(LAYER, self._replay(lambda layer: layer(x), layers), product.check_c)

    def portable_layer(self, x: torch.Tensor, product: Product) -> Contender:
        def call(layer: BlockScaledLinear) -> object:
            with _routes.replaced("sm_90a", GemmProblem, lambda kind, _: list(narrow.on_mma_sync(kind))):
                return layer(x)

        layers = list(map(BlockScaledLinear, self._tensors))
        return Contender(PORTABLE_LAYER, self._replay(call, layers), product.check_c)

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

    def humming(self, a: torch.Tensor, product: Product, all_ms: tuple[int, ...]) -> Contender | Absent:
        """With its own repacked weight and the kernel that its heuristic picks. No amax."""
        if reason := humming_layers.why_absent():
            return Absent(HUMMING, reason)

        # Repacking waits for the first run, where a failure counts against this contender alone.
        layers = self._humming_layers
        run = self._replay(lambda copy: layers(all_ms)[copy](a), range(len(self._stored)))
        return Contender(HUMMING, run, product.check_c)
