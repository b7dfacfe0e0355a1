"""What the gate and the quantized output add to the two products of a Llama MLP."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

import gemm_amax
from benchmarks import graphs, linears, ours
from benchmarks.compiling import compile_apart
from benchmarks.harness import Case, Contender, Suite, WrongResultError
from benchmarks.operands import MXFP4, MXFP8, Operand, random_operand
from benchmarks.oracle import Matrix, Product, require_small
from benchmarks.projections import FAST_SLACK
from benchmarks.timing import batch_time
from gemm_amax import BlockScaledTensor, Gated

WIDTH, HIDDEN = 4096, 14336
MS = (512, 4096)
FORMATS = (MXFP8, MXFP4)
ROTATIONS = 48  # The difference is small beside the swings of a card at its power limit.
BARE, GATED, COMPILED = "bare products", "gated", "gated, compiled"

Weights = Sequence[BlockScaledTensor]
Result = tuple[BlockScaledTensor, Tensor, tuple[Tensor, Tensor]]


def _gated(x: BlockScaledTensor, gate_up: BlockScaledTensor, down: BlockScaledTensor) -> Result:
    inner, amax = gemm_amax.gemm(x, gate_up, activation=Gated(), out_format="mxfp8", precision="fast")
    return inner, amax, gemm_amax.gemm(inner, down, precision="fast")


class Mlp:
    """M rows of MXFP8, and the contenders that take them through the weights."""

    def __init__(self, m: int, weights: Sequence[Operand], copies: Sequence[Weights]) -> None:
        gate_up, self._down = (weight.values for weight in weights)
        self._copies, self._device = copies, gate_up.device
        # The first product then has values of about 1, where SiLU differs from its asymptotes.
        x = torch.randn(m, WIDTH, device=self._device) / WIDTH**0.5
        self._x = gemm_amax.quantize(x, "mxfp8")
        self._pairs = linears.rounded(x, MXFP8).double() @ gate_up.double().T
        self._inner = functional.silu(self._pairs[:, 0::2]) * self._pairs[:, 1::2]
        self._rounded = linears.rounded(self._inner.float(), MXFP8)

    def bare(self) -> Contender:
        """Nothing joins them: the second takes the MLP's inner values, quantized beforehand."""
        inputs = self._x, gemm_amax.quantize(self._inner.float(), "mxfp8")
        expected = Matrix(self._pairs), Product(self._rounded, self._down)

        def both(weights: Weights) -> list[tuple[Tensor, Tensor]]:
            return [gemm_amax.gemm(a, b, precision="fast") for a, b in zip(inputs, weights, strict=True)]

        def check(results: Sequence[tuple[Tensor, Tensor]]) -> None:
            for matrix, result in zip(expected, results, strict=True):
                matrix.check_c_and_amax(result, FAST_SLACK)

        return Contender(BARE, graphs.replay(both, self._copies, self._device), check)

    def gated(self, name: str, function: Callable[..., Result]) -> Contender:
        run = graphs.replay(lambda weights: function(self._x, *weights), self._copies, self._device)
        return Contender(name, run, self._check_gated)

    def _row_errors(self, inner: Tensor) -> Tensor:
        return (inner - self._inner).norm(dim=1) / self._inner.norm(dim=1)

    def _check_gated(self, result: Result) -> None:
        """Each product by itself, since MXFP8's noise would hide a fault in the second.

        A value near a tie may round either way, but is as far from the truth on both sides.
        """
        inner, amax, second = result
        if (inner.format, inner.shape) != ("mxfp8", self._inner.shape):
            raise WrongResultError(f"the gate gives {inner}, expected mxfp8 {tuple(self._inner.shape)}")
        values = inner.data.float() * inner.scales.float().repeat_interleave(MXFP8.block, dim=1)
        excess = self._row_errors(values) - self._row_errors(self._rounded)
        require_small("beyond MXFP8's rounding, a gated row", excess.max().item(), FAST_SLACK)
        Matrix(self._inner).check_amax(amax)
        Product(values, self._down).check_c_and_amax(second, FAST_SLACK)


def _rotating(weights: Sequence[Operand], device: torch.device) -> list[Weights]:
    nbytes = sum(weight.stored_bytes for weight in weights)
    return graphs.copies(lambda: [ours.as_tensor(weight.clone()) for weight in weights], nbytes, device)


def cases(device: torch.device) -> Iterator[Case]:
    for format in FORMATS:
        weights = [random_operand(n, k, format, device) for n, k in ((2 * HIDDEN, WIDTH), (WIDTH, HIDDEN))]
        copies = _rotating(weights, device)
        for m in MS:
            mlp = Mlp(m, weights, copies)
            contenders = [mlp.gated(GATED, _gated), mlp.gated(COMPILED, compile_apart(_gated)), mlp.bare()]
            yield Case(f"{format.name} weights, M = {m}", contenders)


SUITE = Suite(
    name="mlp",
    title=(
        'GPU time for a Llama-3-8B MLP with MXFP8 activations and precision="fast", from CUDA graphs over '
        'rotating weights ("gated" has activation=Gated() and out_format="mxfp8")'
    ),
    cases=cases,
    timer=functools.partial(batch_time, rotations=ROTATIONS),
    baselines=(BARE,),
    no_grad=True,
)
