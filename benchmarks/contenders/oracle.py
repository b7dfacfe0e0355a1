"""What results are held to.

The checks poison what they have read. The next call gets the same memory, and could otherwise pass without
writing anything.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.cases import WrongResultError

# Rounding to bfloat16 costs up to 2^-8. The rest is for the order and the width of the sums.
TOLERANCE = 1.25 * 2**-8
FAST_SLACK = 5e-3  # What precision="fast" may add.
FAST_TOLERANCE = TOLERANCE + FAST_SLACK


def product(a: Tensor, b: Tensor) -> Tensor:
    return a.double() @ b.double().T


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Row by row, so that one bad tile is not lost in a large matrix."""
    if found.shape not in (expected.shape, (*expected.shape, 1)):
        raise WrongResultError(f"the result has shape {tuple(found.shape)}, expected {tuple(expected.shape)}")
    return (found.reshape(expected.shape).to(expected.dtype) - expected).norm(dim=-1) / expected.norm(dim=-1)


def require_small(what: str, error: float, bound: float) -> None:
    if not error <= bound:  # NaN fails too.
        raise WrongResultError(f"{what} has relative error {error:.1e}, expected at most {bound:.1e}")


def check_amax(amax: Tensor, expected: Tensor) -> None:
    error = abs(amax.item() / expected.abs().max().item() - 1)
    amax.fill_(-torch.inf)
    require_small("amax", error, TOLERANCE)


def check(expected: Tensor, result: Any, bound: float = TOLERANCE) -> None:
    """`result` is a matrix of 16-bit numbers, or such a matrix and its amax."""
    c, amax = (result, None) if isinstance(result, Tensor) else result
    if c.element_size() != 2:
        raise WrongResultError(f"the result is {c.dtype}, expected 16 bits")
    error = row_errors(c, expected).max().item()
    c.fill_(torch.nan)
    require_small("a row", error, bound)
    if amax is not None:
        check_amax(amax, expected)


def check_each(expected: Sequence[Tensor], results: Sequence[Any], bound: float = TOLERANCE) -> None:
    for matrix, result in zip(expected, results, strict=True):
        check(matrix, result, bound)


def check_bytes(what: str, found: Tensor, expected: Tensor, mismatches: float = 0.0) -> None:
    found = found.view(torch.uint8)
    if found.numel() != expected.numel():
        raise WrongResultError(f"the {what} have {found.numel()} bytes, expected {expected.numel()}")
    differs = found.flatten() != expected.flatten()
    wrong = int(differs.count_nonzero()) if differs.any() else 0  # Counting takes 8 bytes for each.
    found.fill_(0xFF)
    if wrong > mismatches * expected.numel():
        raise WrongResultError(f"{wrong} of {expected.numel()} bytes of the {what} are wrong")
