"""Rounding a weight so that its products with given inputs change least.

With errors E = W − Q and inputs X, the loss is ‖E·Xᵀ‖² = ‖E·L‖², where L·Lᵀ = XᵀX. L is lower triangular, so
column j of E·L is L[j, j] · (E[:, j] + Σ E[:, i] · L[i, j] / L[j, j]) over i > j. Going from the last column
to the first, each is rounded to the value that cancels most of that sum. This is GPTQ (Frantar et al., 2022)
in the form of LDLQ (Chee et al., 2023), which needs no inverse.

Below `refine`, tensors have a leading dimension for experts, which share each launch.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_amax._core import formats
from gemm_amax._routes.reference import mse
from gemm_amax._routes.reference.quantize import as_blocks
from gemm_amax._tensor.tensor import BlockScaledTensor, assemble
from gemm_amax_kernels.config.formats import E2M1, E4M3, E8M0, FORMATS, K_GRANULE, Format, Number

# Fewer tokens say too little about a layer's inputs.
LEAST_TOKENS = 64
# A first token's inputs can be 1000 times the median, and all other tokens would pay to fit it. So any token
# counts as if it were at most this many times as large.
_LOUDEST = 16
# Columns that feed each other one at a time. All others get their errors in one product.
_PANEL = 64
# The elements of experts' matrices that are worked on together: 512 MB for each float32 copy.
_CHUNK = 2**27
# By the scales' type: how many bytes either way a block tries, and the bytes that are normal numbers.
# Six steps of E4M3 are a factor of about 1.7, as from a largest element of 6 to one of 3.5.
_NEIGHBOURS = {E4M3: (6, 8, 126), E8M0: (1, 1, 254)}


class Gram(NamedTuple):
    """XᵀX in float32, and the number of X's rows."""

    matrix: Tensor
    tokens: Tensor | int

    @classmethod
    def of(cls, rows: Tensor, tokens: Tensor | int) -> "Gram":
        norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
        limit = _LOUDEST * norms.where(norms > 0, torch.nan).nanmedian()
        rows = rows * (limit / norms).where(norms > limit, 1).to(rows.dtype)
        if rows.is_cuda and rows.itemsize == 2:  # on the tensor cores
            return cls(torch.mm(rows.T, rows, out_dtype=torch.float32), tokens)
        return cls((wide := rows.float()).T @ wide, tokens)


def refine(name: str, start: BlockScaledTensor, dense: Tensor, grams: Iterator[Gram]) -> BlockScaledTensor:
    """`start` is `dense`, quantized, and `grams` has one for each of its matrices."""
    *leading, n, k = start.shape
    whole = dense.new_ones((), dtype=torch.float32) if start.global_scale is None else start.global_scale
    parts = (dense, start._elements, start.scales.view(torch.uint8), whole.expand(*leading, n, 1))
    count, refined = max(1, _CHUNK // (k * max(n, k))), []
    for chunk in zip(*(each.reshape(-1, n, each.shape[-1]).split(count) for each in parts), strict=True):
        order, lower, is_known = _factor(name, list(itertools.islice(grams, count)))
        weight, *old, wholes = chunk
        new = _round(weight, old[1], wholes, order, lower, FORMATS[start.format])
        refined.append([each.where(is_known, kept) for each, kept in zip(new, old, strict=True)])
    elements, codes = (torch.cat(each).view(*leading, n, -1) for each in zip(*refined, strict=True))
    return assemble(elements, codes, start.global_scale, start.format, k, start.dtype)


def _round(
    dense: Tensor, codes: Tensor, whole: Tensor, order: Tensor, lower: Tensor, format: Format
) -> tuple[Tensor, Tensor]:
    """The bytes of elements and scales. A scale hardly matters to eight-bit elements, which keep theirs."""
    back, diagonal = order.argsort(), lower.diagonal(0, 1, 2).clone()
    if format.element == E2M1:
        codes = _search_scales(dense, codes, whole, diagonal.square().gather(1, back), format)
    scales = _scales(codes, whole, format).repeat_interleave(format.blocking.size, -1)
    errors, scales = (_rows(each.mT, order).float() for each in (dense, scales))
    values = _feed_back(errors, scales, lower.div_(diagonal[:, None]).tril_(-1), format.element)
    padded = formats.pad(_rows(values, back).mT, (-dense.shape[-1] % K_GRANULE,))
    return formats.narrow(padded, format.element).view(torch.uint8), codes


def _rows(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices[torch.arange(len(order), device=order.device)[:, None], order].contiguous()


def _factor(name: str, grams: list[Gram]) -> tuple[Tensor, Tensor, Tensor]:
    """The order of the columns, L in that order, and which matrices have seen enough tokens.

    The largest inputs come last, so their columns are rounded first and all others make up for them.
    """
    gram = torch.stack([each.matrix for each in grams])
    tokens = gram.new_tensor([int(each.tokens) for each in grams])[:, None]
    squares, order = gram.diagonal(0, 1, 2).sort(stable=True)
    if not squares.isfinite().all():
        raise ValueError(f"calibration: gives {name} inputs that are not finite, in the dense model")
    gram = _rows(_rows(gram, order).mT, order)
    # Chance correlations grow as K / tokens, and fitting them would harm all other text.
    damping = 0.05 + 0.5 * gram.shape[-1] / tokens.clamp(min=1)
    # Not by the mean square, with which a few large columns would drown the others.
    usual = (squares + squares[:, squares.shape[1] // 2, None]) / 2
    gram.diagonal(0, 1, 2).add_((damping * usual).clamp(min=2.0**-100))
    return order, torch.linalg.cholesky(gram), tokens[..., None] >= LEAST_TOKENS


def _scales(codes: Tensor, whole: Tensor, format: Format) -> Tensor:
    return formats.widen(codes, format.blocking.scale, torch.float32) * whole


def _search_scales(dense: Tensor, codes: Tensor, whole: Tensor, costs: Tensor, format: Format) -> Tensor:
    """For each block, the scale near its own with the least squared error, weighted by columns' `costs`."""
    reach, lowest, highest = _NEIGHBOURS[format.blocking.scale]
    magnitudes, costs = (as_blocks(each, format.blocking.size) for each in (dense.abs(), costs[:, None]))
    best, least = codes, torch.full_like(codes, torch.inf, dtype=torch.float32)
    for offset in sorted(range(-reach, reach + 1), key=abs):
        tried = (codes.int() + offset).clamp(lowest, highest).byte()
        scales = _scales(tried, whole, format)[..., None]
        restored = mse._round(magnitudes / scales, format.element).mul_(scales)
        loss = restored.sub_(magnitudes).square_().mul_(costs).sum(-1)
        best, least = tried.where(loss < least, best), torch.minimum(loss, least)
    return best


def _feed_back(errors: Tensor, scales: Tensor, feedback: Tensor, element: Number) -> Tensor:
    """The elements' values. `errors` is Wᵀ at first, and becomes Eᵀ row by row. The host never waits."""
    values = torch.empty_like(errors)
    for start in reversed(range(0, errors.shape[1], _PANEL)):
        panel, done = slice(start, start + _PANEL), slice(start + _PANEL, None)
        own = errors[:, panel]
        targets = torch.baddbmm(own, feedback[:, done, panel].mT, errors[:, done])
        parts = (targets, feedback[:, panel, panel].mT.contiguous(), own, scales[:, panel], values[:, panel])
        columns = zip(*(reversed(part.split(1, 1)) for part in parts), strict=True)
        for target, factors, error, scale, value in columns:
            target = torch.baddbmm(target, factors, own).div_(scale)
            torch.copysign(mse._round(target.abs(), element), target, out=value)
            error.addcmul_(value, scale, value=-1)
    return values
