"""Products of each expert's rows with its low-rank factor, in bfloat16. None of them waits for the host.

A factor is (E, r, width), `wide` rows are (R, width), and `low` rows are (R, r). Both r and the width are
multiples of 8. Wide rows past the last end may hold anything, and every result has zeros there.
"""

import torch
from torch import Tensor

from api_base import device, torch_compat

DTYPE = torch.bfloat16
_MOST_GROUPS = 1023  # torch prepares them in one CTA


def for_groups(ends: Tensor, rows: int) -> "Grouped | Masked":
    """torch's other ways through `grouped_mm` copy the ends to the host."""
    has_kernel = device.inspect(ends.device).arch in torch_compat.GROUPED_MM_ARCHS
    return (Grouped if has_kernel and rows and 0 < len(ends) <= _MOST_GROUPS else Masked)(ends, rows)


class Grouped:
    """On `grouped_mm`, which writes no row past the last end, nor in every release an empty group's sum."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        self._ends, self._rows = ends, rows
        self._is_unused = (torch.arange(rows, device=ends.device) >= ends[-1])[:, None]

    def shrink(self, wide: Tensor, factor: Tensor) -> Tensor:
        return torch_compat.grouped_mm(wide, factor.mT, self._ends).masked_fill_(self._is_unused, 0)

    def expand(self, low: Tensor, factor: Tensor) -> Tensor:
        """The last expert also takes the unused rows, whose zeros then give zeros."""
        ends = self._ends.clone()
        ends[-1:].fill_(self._rows)
        return torch_compat.grouped_mm(low, factor, ends)

    def outer(self, low: Tensor, wide: Tensor) -> Tensor:
        """Both are row-major: in any other layout, a group's rows would have to be a multiple of 8."""
        is_empty = torch.diff(self._ends, prepend=self._ends.new_zeros(1)) == 0
        return torch_compat.grouped_mm(low.T, wide, self._ends).masked_fill_(is_empty[:, None, None], 0)


class Masked:
    """As one factor of rank E·r, of which a row keeps its own expert's part. That is E times the work."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        row = torch.arange(rows, device=ends.device)[:, None]
        self._is_own = ((row >= torch.cat([ends.new_zeros(1), ends])[:-1]) & (row < ends))[..., None]

    def _spread(self, low: Tensor) -> Tensor:
        return torch.where(self._is_own, low[:, None], 0).flatten(1)

    def shrink(self, wide: Tensor, factor: Tensor) -> Tensor:
        of_all = (wide @ factor.flatten(0, 1).T).unflatten(1, factor.shape[:2])
        return of_all.masked_fill_(~self._is_own, 0).sum(1)

    def expand(self, low: Tensor, factor: Tensor) -> Tensor:
        return self._spread(low) @ factor.flatten(0, 1)

    def outer(self, low: Tensor, wide: Tensor) -> Tensor:
        sums = self._spread(low).T @ torch.where(self._is_own.any(1), wide, 0)
        return sums.unflatten(0, (self._is_own.shape[1], low.shape[1]))
