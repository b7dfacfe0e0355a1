"""The groups of a grouped product's rows, from their ends."""

import itertools

import torch
from torch import Tensor


def expert_of_each_row(ends: Tensor, rows: int) -> Tensor:
    """It is E for those past the last end."""
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True)


def sensible_ends(offs: Tensor, rows: int) -> Tensor:
    """As the kernels read them: they never fall, and stay in [0, rows]."""
    return offs.clamp(0, rows).cummax(0).values


def on_the_host(offs: Tensor, rows: int) -> list[tuple[int, slice]]:
    """Each expert that has rows, with them."""
    groups = list(enumerate(itertools.pairwise([0, *offs.tolist()])))
    for expert, (start, end) in groups:
        if not start <= end <= rows:
            expected = f"ends that never fall and stay in [0, {rows}]"
            raise ValueError(f"offs: expected {expected}, got {end} after {start} at index {expert}")
    return [(expert, slice(start, end)) for expert, (start, end) in groups if start < end]
