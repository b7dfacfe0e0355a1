"""A grouped product that no route takes, and any one's gradient, on batches of gathered experts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from api_base import gate
from api_base.gate import Passed
from api_base.tensors import aligned, describe
from gemm_amax._api import batching, product, quantizers
from gemm_amax._core import formats, layouts, validation
from gemm_amax_kernels.config.formats import ATOM_ROWS, FORMATS

NAMES = ("a", "b", "a_scales", "b_scales", "a_global", "b_global", "alpha", "bias")


class _Parts(NamedTuple):
    """A plain operand has only elements."""

    elements: Tensor
    scales: Tensor | None
    whole: Tensor | None
    format: str | None

    @classmethod
    def checked(cls, name: str, *parts: Tensor | None, format: str | None) -> "_Parts":
        """Gathering would hide parts that do not fit each other from the checks behind it."""
        (elements, scales, whole), signature, _ = gate.admit([name] * len(parts), parts)
        if format is not None:
            validation.check_parts(name, FORMATS[format], *map(describe, signature))
            scales, whole = aligned(scales), whole if whole is None else whole.view(torch.float32)
        return cls(elements, scales, whole, format)

    @property
    def k(self) -> int:
        assert self.format
        return self.elements.shape[-1] * formats.per_item(FORMATS[self.format].element)

    def gather(self, index: Tensor) -> "_Parts":
        """A copy of those along the first dimension: the rows of A, or the experts of B."""
        elements, scales, whole = _select(self.elements, index), self.scales, self.whole
        if whole is not None and whole.numel() != 1:
            whole = _select(whole.expand(*self.elements.shape[:-1], 1), index)
        if scales is not None:
            scales = self._gather_scales(scales, index.flatten())
        return _Parts(elements, scales, whole, self.format)

    def _gather_scales(self, scales: Tensor, index: Tensor) -> Tensor:
        assert self.format
        each = math.prod(self.elements.shape[1:-1])
        if each % ATOM_ROWS == 0:
            return _select(
                scales.view(len(self.elements), len(scales) // len(self.elements)), index
            ).flatten()
        rows = (index[:, None] * each + torch.arange(each, device=index.device)).flatten()
        return layouts.gather_rows(scales, rows, FORMATS[self.format].blocking.scale_bytes(self.k))


def _select(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[index]`. Bytes move eight at a time where they can, as torch copies item by item."""
    is_wide = tensor.dtype == torch.uint8 and tensor.shape[-1] % 8 == 0 and tensor.numel() > 0
    items = aligned(tensor).view(torch.int64) if is_wide else tensor
    return items.index_select(0, index.flatten()).view(tensor.dtype).unflatten(0, index.shape)


@torch.no_grad()
def multiply(
    tensors: Sequence[Any], offs: Tensor, precision: str, a_format: str | None, b_format: str, factor: float
) -> Tensor:
    """(T, N) in float32, from the tensors that `NAMES` lists."""
    a, b, sfa, sfb, a_global, b_global, alpha, bias = tensors
    tokens = _Parts.checked("a", a, sfa, a_global, format=a_format)
    weights = _Parts.checked("b", b, sfb, b_global, format=b_format)

    def batch(experts: Tensor, rows: Tensor) -> Tensor:
        sides = zip(tokens.gather(rows)[:3], weights.gather(experts)[:3], strict=True)
        # A batch has one bias for all its matrices.
        shared = None if bias is None or len(experts) > 1 else bias.index_select(0, experts)[0]
        passed = gate.admit(NAMES, (*(part for pair in sides for part in pair), alpha, shared))
        c, _ = product.gemm(passed, torch.float32, precision, a_format, b_format, factor)
        return c if bias is None or shared is not None else c.add_(bias.index_select(0, experts)[:, None])

    result = b.new_empty((len(a), b.shape[1]), dtype=torch.float32)
    return batching.over_groups(offs, result, math.prod(b.shape[1:]), batch)


@torch.no_grad()
def input_gradient(passed: Passed, format: str) -> Tensor:
    """(T, K) with K's padding, from (grad, b, offs, sfb, b_global): each row times its dequantized expert."""
    (grad, b, offs, sfb, b_global), _, _ = passed
    weights = _Parts.checked("b", b, sfb, b_global, format=format)

    def batch(experts: Tensor, rows: Tensor) -> Tensor:
        parts = gate.admit(("b", "b_scales", "b_global"), weights.gather(experts)[:3])
        with torch.autocast(grad.device.type, enabled=False):
            return _select(grad, rows) @ quantizers.dequantize(parts, format, grad.dtype)

    result = grad.new_empty((len(grad), weights.k))
    return batching.over_groups(offs, result, b.shape[1] * weights.k * grad.itemsize, batch)
