"""The product, summed in float64."""

from collections.abc import Sequence
from typing import Any

import torch

from api_base.device import Device
from gemm_amax._core import formats, layouts
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import Amax, Buffers, Epilogue, Extent, GemmProblem, Operand
from gemm_amax._core.route import REFERENCE, Untimed
from gemm_amax_kernels.config.arguments import Sizes, Strides


def _lines(tensor: torch.Tensor, shape: tuple[int, int, int], strides: Strides) -> torch.Tensor:
    """What a kernel would find at the tensor's address: (batches, lines, items of a line)."""
    return tensor.as_strided(shape, (strides.batch // tensor.itemsize, strides.line // tensor.itemsize, 1))


def elements(
    operand: Operand, strides: Strides, rows: int, sizes: Sizes, stored: torch.Tensor
) -> torch.Tensor:
    """A view of shape (L, rows, items of K)."""
    if operand.k_major:
        return _lines(stored, (sizes.l, rows, sizes.k // formats.per_item(operand.number)), strides)
    return _lines(stored, (sizes.l, sizes.k, rows), strides).mT


def _values(
    operand: Operand, strides: Strides, rows: int, sizes: Sizes, stored: torch.Tensor, blocked: torch.Tensor
) -> torch.Tensor:
    """(L, rows, K). float64 holds any element times any scale."""
    blocking, k, l = operand.blocking, sizes.k, sizes.l
    values = formats.widen(elements(operand, strides, rows, sizes, stored), operand.number, torch.float64)
    if blocking is None:
        return values
    codes = layouts.unblock(blocked, l, rows, blocking.scale_bytes(k))
    factors = formats.widen(codes, blocking.scale, torch.float64).repeat_interleave(blocking.size, dim=2)
    return values * factors[..., :k]


def _sums(problem: GemmProblem, given: Buffers) -> torch.Tensor:
    """(L, M, N) in float32."""
    m, n, _, l = sizes = problem.sizes
    if 0 in sizes:
        return given.b.new_zeros((l, m, n), dtype=torch.float32)
    a = _values(problem.a, problem.strides.a, m, sizes, given.a, given.sfa)
    b = _values(problem.b, problem.strides.b, n, sizes, given.b, given.sfb)
    return (a @ b.mT).float()


def _affine(sums: torch.Tensor, epilogue: Epilogue, given: Buffers, factor: float) -> torch.Tensor:
    """With the roundings of the kernels. float64 stands in for their fused multiply-add."""
    (l, m, n), scale = sums.shape, sums.new_ones(())
    if epilogue.a_global == Extent.EACH_ROW:
        sums = sums * given.a_global.view(l, m, 1)
    elif epilogue.a_global:
        scale = given.a_global.view(())
    if epilogue.b_global:
        shape = (l, 1, n) if epilogue.b_global == Extent.EACH_ROW else ()
        scale = scale * given.b_global.view(torch.float32).view(shape)
    scale = scale * factor if given.alpha is None else scale * factor * given.alpha
    return (sums.double() * scale + (0.0 if given.bias is None else given.bias)).float()


def _finish(problem: GemmProblem, sums: torch.Tensor, given: Buffers, factor: float) -> None:
    """The epilogue: from (L, M, N) sums in float32, to C and amax."""
    epilogue = problem.epilogue
    result = _affine(sums, epilogue, given, factor) if epilogue.is_affine else sums
    if result.numel():
        rounded = formats.narrow(result, epilogue.output)
        l, m, stored_n = rounded.shape
        _lines(given.c.view(rounded.dtype), (l, m, stored_n), problem.strides.c).copy_(rounded)
    if epilogue.amax:
        largest = result.abs().max() if result.numel() else result.new_zeros(())
        given.amax.copy_(largest if epilogue.amax == Amax.FRESH else torch.maximum(given.amax, largest))


def _plan(problem: GemmProblem, device: Device) -> Plan:
    def multiply(tensors: Sequence[Any], factor: float) -> None:
        given = Buffers(*tensors)
        _finish(problem, _sums(problem, given), given, factor)

    return InPyTorch(multiply)


def candidates(kind: GemmProblem) -> list[Untimed]:
    """An entry quantizes A first, and composes what is not basic from such products."""
    is_empty = kind.sizes and 0 in kind.sizes  # It has nothing to quantize.
    takes_it = (
        kind.is_basic and kind.b.blocking and not kind.b.is_transposed and (is_empty or not kind.a.rounded_to)
    )
    return [Untimed("reference", _plan, rank=REFERENCE)] if takes_it else []
