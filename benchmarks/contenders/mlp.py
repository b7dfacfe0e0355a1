"""An MLP on MXFP8 rows, whose first product has the gate and quantizes its result."""

from collections.abc import Sequence

import torch
from torch import Tensor

import gemm_amax
from benchmarks.contenders import mixtures, oracle, products
from benchmarks.contenders.operands import MXFP8, Format, Operand, encode, rounded
from benchmarks.harness import graphs
from benchmarks.harness.cases import Trial
from benchmarks.shapes import Model
from gemm_amax import BlockScaledTensor, Gated

Result = tuple[BlockScaledTensor, Tensor, tuple[Tensor, Tensor]]


def _operands(model: Model, m: int, format: Format, device: torch.device) -> tuple[list[Operand], Operand]:
    """The first product then has values of about 1, where SiLU differs from its asymptotes."""
    x = encode(torch.randn(m, model.hidden, device=device) / model.hidden**0.5, MXFP8)
    return products.weights(model.mlp, format, device), x


def bare(model: Model, m: int, format: Format, device: torch.device) -> Trial:
    """Nothing joins the two products: the second takes the MLP's inner values, quantized beforehand."""
    (gate_up, down), x = _operands(model, m, format, device)
    pairs = oracle.product(x.values, gate_up.values)
    inner = encode(mixtures.SWIGLU.apply(pairs), MXFP8)
    expected, inputs = (pairs, oracle.product(inner.values, down.values)), (x.tensor(), inner.tensor())

    def both(weights: Sequence[BlockScaledTensor]) -> list[tuple[Tensor, Tensor]]:
        graphs.torch_kernel(device)
        return [gemm_amax.gemm(a, b, precision="fast") for a, b in zip(inputs, weights, strict=True)]

    batch = graphs.replay(both, products.rotating((gate_up, down), Operand.tensor), device, m)
    return Trial(batch, lambda results: oracle.check_each(expected, results, oracle.FAST_TOLERANCE))


def fused(model: Model, m: int, format: Format, device: torch.device) -> Trial:
    (gate_up, down), x = _operands(model, m, format, device)
    exact, a = mixtures.SWIGLU.apply(oracle.product(x.values, gate_up.values)), x.tensor()

    def both(weights: Sequence[BlockScaledTensor]) -> Result:
        graphs.torch_kernel(device)
        inner, amax = gemm_amax.gemm(a, weights[0], activation=Gated(), out_format="mxfp8", precision="fast")
        return inner, amax, gemm_amax.gemm(inner, weights[1], precision="fast")

    def check(result: Result) -> None:
        """Each product by itself, since MXFP8's noise would hide a fault in the second.

        A value near a tie may round either way, but is as far from the truth on both sides.
        """
        inner, amax, second = result
        values = inner.data.float() * inner.scales.float().repeat_interleave(MXFP8.block, dim=1)
        excess = oracle.row_errors(values, exact) - oracle.row_errors(rounded(exact, MXFP8), exact)
        oracle.require_small("beyond MXFP8's rounding, a gated row", excess.max().item(), oracle.FAST_SLACK)
        oracle.check_amax(amax, exact)
        oracle.check(oracle.product(values, down.values), second, oracle.FAST_TOLERANCE)

    return Trial(graphs.replay(both, products.rotating((gate_up, down), Operand.tensor), device, m), check)
