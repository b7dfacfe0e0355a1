"""An operand as an op gets it, and some of its rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from api_base import gate
from api_base.tensors import aligned, describe
from gemm_amax._core import formats, layouts, validation
from gemm_amax_kernels.config.formats import FORMATS


class Parts(NamedTuple):
    """A plain operand has only elements."""

    elements: Tensor
    scales: Tensor | None
    whole: Tensor | None
    format: str | None

    @classmethod
    def checked(cls, name: str, *parts: Tensor | None, format: str | None) -> "Parts":
        """Taking rows would hide parts that do not fit each other from the checks behind it."""
        (elements, scales, whole), signature, _ = gate.admit([name] * len(parts), parts)
        if format is not None:
            validation.check_parts(name, FORMATS[format], *map(describe, signature))
            scales, whole = aligned(scales), whole if whole is None else whole.view(torch.float32)
        return cls(elements, scales, whole, format)

    @property
    def k(self) -> int:
        """With its padding."""
        assert self.format
        return self.elements.shape[-1] * formats.per_item(FORMATS[self.format].element)

    def take(self, first: int | slice, rows: Tensor | None = None) -> "Parts":
        """`elements[first]`, and of those experts perhaps only some `rows`."""
        (elements, scales, whole, format), index = self, (first,) if rows is None else (first, rows)
        if whole is not None:
            whole = whole.view(()) if whole.numel() == 1 else whole.expand(*elements.shape[:-1], 1)[index]
        if scales is not None and format:
            each = math.prod(elements.shape[1:-1])
            starts = torch.arange(len(elements), device=elements.device)[first] * each
            own = starts.view(-1, 1) + (torch.arange(each, device=elements.device) if rows is None else rows)
            scales = layouts.gather_rows(scales, own.flatten(), FORMATS[format].blocking.scale_bytes(self.k))
        return Parts(elements[index], scales, whole, format)
