"""The copies that bring tensors into the form that a problem describes. Most calls need none."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from api_base.tensors import TensorDesc, aligned
from gemm_amax._api.quantizers import Quantizer
from gemm_amax._core import formats, layouts
from gemm_amax._core.problem import Extent, GemmProblem, Operand
from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS


def is_fit(
    elements: TensorDesc, scales: TensorDesc | None, whole: TensorDesc | None, rows: int, batches: int
) -> bool:
    """Of one operand, with `rows` in each matrix."""
    if elements.misalignment or not elements.is_contiguous:
        return False
    if scales and (scales.misalignment or not scales.is_contiguous or (batches > 1 and rows % ATOM_ROWS)):
        return False
    return not whole or (whole.numel in (1, batches * rows) and whole.is_contiguous)


def _by_batch(blocked: Tensor | None, operand: Operand, rows: int, sizes: Sizes) -> Tensor | None:
    """The kernels want each matrix of a batch to start a new atom."""
    if blocked is None or operand.blocking is None:
        return None
    blocks = operand.blocking.scale_bytes(sizes.k)
    return aligned(layouts.regroup(blocked, (1, sizes.l * rows), (sizes.l, rows), blocks))


def _for_each_row(whole: Tensor | None, elements: Tensor) -> Tensor | None:
    return (
        whole if whole is None or whole.numel() == 1 else whole.expand(*elements.shape[:-1], 1).contiguous()
    )


def fit(problem: GemmProblem, quantizer: Quantizer | None, tensors: Sequence[Any]) -> Sequence[Any]:
    """`quantizer` is for activations that no route can quantize on their way."""
    a, b, sfa, sfb, a_global, b_global, *others = tensors
    m, n, k, _ = sizes = problem.sizes
    if quantizer:
        a, sfa, whole = quantizer.run(a)
        a_global = whole if problem.epilogue.a_global else None
    elif not problem.a.blocking:
        a = a.to(formats.dtype_of(problem.a.number))
        a = a if a.shape[-1] == k else pad(a, (0, k - a.shape[-1]))
    if problem.groups:  # B is one matrix
        n, sizes = n * sizes.l, sizes._replace(l=1)
    blocked = _by_batch(sfa, problem.a, m, sizes), _by_batch(sfb, problem.b, n, sizes)
    is_by_expert = problem.epilogue.b_global == Extent.EACH_EXPERT
    wholes = _for_each_row(a_global, a), b_global.contiguous() if is_by_expert else _for_each_row(b_global, b)
    others = [each if each is None else each.contiguous() for each in others]
    return aligned(a), aligned(b), *blocked, *wholes, *others
