"""The float64 product that every contender's bfloat16 result is held to."""

from collections.abc import Iterable

import torch

from benchmarks.harness import WrongResultError

# Rounding to bfloat16 costs up to 2^-8. The rest is for the order and the width of the sums.
TOLERANCE = 1.25 * 2**-8


class Product:
    """`a @ b.T + bias`, for a (M, K) and b (N, K).

    The checks poison what they have read. torch's allocator hands that memory to the next call, which
    could otherwise pass without writing anything.
    """

    def __init__(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        self._c = a.double() @ b.double().T
        if bias is not None:
            self._c += bias
        self._amax = self._c.abs().max().item()

    def check_c(self, c: torch.Tensor, slack: float = 0.0) -> None:
        """`slack` widens the tolerance, for a contender that is inexact by design."""
        shape = tuple(self._c.shape)
        if c.shape not in (shape, (*shape, 1)) or c.dtype != torch.bfloat16:
            raise WrongResultError(f"C is {c.dtype} {tuple(c.shape)}, expected bfloat16 {shape}")
        # Row by row, so that one bad tile is not lost in a large matrix.
        errors = (c.reshape(shape).double() - self._c).norm(dim=1) / self._c.norm(dim=1)
        c.fill_(torch.nan)
        _require_small("a row of C", errors.max().item(), TOLERANCE + slack)

    def check_c_and_amax(self, result: Iterable[torch.Tensor]) -> None:
        c, amax = result
        amax_error = abs(amax.item() - self._amax) / self._amax
        amax.fill_(-torch.inf)
        self.check_c(c)
        _require_small("amax", amax_error)


def _require_small(what: str, error: float, bound: float = TOLERANCE) -> None:
    if not error <= bound:  # NaN fails too.
        raise WrongResultError(f"{what} has relative error {error:.1e}, expected at most {bound:.1e}")
