"""The float64 values that every contender's bfloat16 result is held to."""

from collections.abc import Iterable, Sequence

import torch

from benchmarks.harness import WrongResultError

# Rounding to bfloat16 costs up to 2^-8. The rest is for the order and the width of the sums.
TOLERANCE = 1.25 * 2**-8


class Matrix:
    """What C should be.

    The checks poison what they have read. torch's allocator hands that memory to the next call, which
    could otherwise pass without writing anything.
    """

    def __init__(self, c: torch.Tensor) -> None:
        self._c, self._amax = c, c.abs().max().item()

    def check_c(self, c: torch.Tensor, slack: float = 0.0) -> None:
        """`slack` widens the tolerance, for a contender that is inexact by design."""
        shape = tuple(self._c.shape)
        if c.shape not in (shape, (*shape, 1)) or c.dtype != torch.bfloat16:
            raise WrongResultError(f"C is {c.dtype} {tuple(c.shape)}, expected bfloat16 {shape}")
        # Row by row, so that one bad tile is not lost in a large matrix.
        errors = (c.reshape(shape).double() - self._c).norm(dim=1) / self._c.norm(dim=1)
        c.fill_(torch.nan)
        require_small("a row of C", errors.max().item(), TOLERANCE + slack)

    def check_amax(self, amax: torch.Tensor) -> None:
        error = abs(amax.item() - self._amax) / self._amax
        amax.fill_(-torch.inf)
        require_small("amax", error)

    def check_c_and_amax(self, result: Iterable[torch.Tensor], slack: float = 0.0) -> None:
        c, amax = result
        self.check_c(c, slack)
        self.check_amax(amax)


class Product(Matrix):
    """`a @ b.T + bias`, for a (M, K) and b (N, K)."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        c = a.double() @ b.double().T
        super().__init__(c if bias is None else c + bias)


class GroupedProduct(Matrix):
    """The first `sizes[0]` rows of a (T, K) times expert 0 of b (E, N, K), the next times expert 1, etc."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, sizes: Sequence[int]) -> None:
        groups = zip(a.split(list(sizes)), b, strict=True)
        super().__init__(torch.cat([rows.double() @ w.double().T for rows, w in groups if len(rows)]))


def require_small(what: str, error: float, bound: float = TOLERANCE) -> None:
    if not error <= bound:  # NaN fails too.
        raise WrongResultError(f"{what} has relative error {error:.1e}, expected at most {bound:.1e}")
