"""The product in plain PyTorch. It defines the result, and is the back end for CPU tensors."""

import torch

from gemm_amax import _formats, _scales
from gemm_amax._problem import Problem
from gemm_amax_kernels.common.arguments import Layout, Strides
from gemm_amax_kernels.common.formats import ceil_div


def _lines(tensor: torch.Tensor, shape: tuple[int, int, int], strides: Strides) -> torch.Tensor:
    """What a kernel would find at the tensor's address: (batches, lines, items of a line)."""
    return tensor.as_strided(shape, (strides.batch // tensor.itemsize, strides.line // tensor.itemsize, 1))


def _decode(
    problem: Problem, layout: Layout, rows: int, stored: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """(L, rows, K). float64 holds any element times any scale."""
    blocking, k, l = problem.blocking, problem.sizes.k, problem.sizes.l
    element = problem.element(layout)
    if layout.k_major:
        elements = _lines(stored, (l, rows, k // _formats.per_item(element)), layout.strides)
    else:
        elements = _lines(stored, (l, k, rows), layout.strides).mT
    codes = _scales.unblock(scales, l, rows, ceil_div(k, blocking.size))
    factors = _formats.widen(codes, blocking.scale, torch.float64).repeat_interleave(blocking.size, dim=2)
    return _formats.widen(elements, element, torch.float64) * factors[..., :k]


def multiply(
    problem: Problem, a: torch.Tensor, b: torch.Tensor, sfa: torch.Tensor, sfb: torch.Tensor
) -> torch.Tensor:
    """(L, M, N) in float32."""
    m, n, k, l = problem.sizes
    left = (
        _lines(a, (l, m, k), problem.a.strides).double()
        if problem.plain_a
        else _decode(problem, problem.a, m, a, sfa)
    )
    return (left @ _decode(problem, problem.b, n, b, sfb).mT).float()


def store(problem: Problem, result: torch.Tensor, c: torch.Tensor, amax: torch.Tensor) -> None:
    """Round (L, M, N) float32 into an N-major `c`, and merge its largest magnitude into `amax`."""
    largest = result.new_zeros(())
    if result.numel():
        rounded = _formats.narrow(result, problem.output)
        l, m, stored_n = rounded.shape
        _lines(c.view(rounded.dtype), (l, m, stored_n), problem.c_strides).copy_(rounded)
        largest = result.abs().max()
    amax.copy_(torch.maximum(amax, largest))
