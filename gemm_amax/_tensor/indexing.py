"""What an index into a block-scaled tensor means for each of its parts."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from api_base import checks
from gemm_amax_kernels.config.formats import Format

Entries = tuple[int | slice, ...]


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)


def _check_entry(entry: Any, dimension: int, size: int) -> None:
    if isinstance(entry, slice):
        for part in (entry.start, entry.stop, entry.step):
            checks.require(part is None or _is_integer(part), "index", "a slice of integers", type(part))
        checks.require(entry.step is None or entry.step > 0, "index", "a positive step", entry.step)
    elif not -size <= entry < size:
        raise IndexError(f"index {entry} is out of range for dimension {dimension}, of size {size}")


def resolve(index: Any, shape: Sequence[int], format: Format) -> tuple[Entries, int, int]:
    """An entry for each dimension before K, and where the chosen part of K starts and stops."""
    entries: list[Any] = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        is_known = entry is ... or isinstance(entry, slice) or _is_integer(entry)
        checks.require(is_known, "index", "integers, slices or `...`", type(entry))
    gaps = [place for place, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1:
        raise IndexError("an index can have only one `...`")
    if len(entries) - len(gaps) > len(shape):
        raise IndexError(f"too many indices for a tensor of shape {tuple(shape)}")
    gap = gaps[0] if gaps else len(entries)
    before, after = entries[:gap], entries[gap + 1 :]
    entries = before + [slice(None)] * (len(shape) - len(before) - len(after)) + after
    for dimension, entry in enumerate(entries):
        _check_entry(entry, dimension, shape[dimension])
    return tuple(entries[:-1]), *_cut_k(entries[-1], shape[-1], format)


def _clamp(bound: int | None, default: int, k: int) -> int:
    """As `slice.indices` would, but K may be symbolic."""
    return default if bound is None else max(bound + k, 0) if bound < 0 else min(bound, k)


def _cut_k(entry: int | slice, k: int, format: Format) -> tuple[int, int]:
    size = format.blocking.size
    if isinstance(entry, slice) and (entry.step is None or entry.step == 1):
        start, stop = _clamp(entry.start, 0, k), _clamp(entry.stop, k, k)
        if all(end == k or end % size == 0 for end in (start, stop)):
            return (start, stop) if start < stop else (0, 0)
    raise ValueError(
        f"index: expected a slice that cuts K only between {format.name}'s blocks of {size}, "
        f"with no step, got {entry} for K = {k}"
    )


def select_global_scale(whole: torch.Tensor | None, entries: Entries) -> torch.Tensor | None:
    """A dimension along which it is broadcast stays so."""
    if whole is None or whole.dim() < 2:
        return whole
    pairs = zip(entries[len(entries) + 1 - whole.dim() :], whole.shape[:-1], strict=True)
    chosen = [entry if size != 1 else slice(None) if isinstance(entry, slice) else 0 for entry, size in pairs]
    return whole[tuple(chosen)]
