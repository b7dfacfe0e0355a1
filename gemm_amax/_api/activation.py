"""The functions that may follow a product."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from api_base import checks
from gemm_amax._core import formats
from gemm_amax._routes.reference import activation as reference
from gemm_amax_kernels.config import arguments

FUNCTIONS = reference.FUNCTIONS


@dataclass(frozen=True)
class Gated:
    """(u + up_offset) · function(g), where g is column 2j of a product and u is column 2j + 1.

    With a `limit`, g is first cut off above it, and u at ±limit. "silu" is g · σ(alpha · g).
    gpt-oss has `Gated("silu", alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    function: str = "silu"
    _: KW_ONLY
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        checks.one_of("function", self.function, FUNCTIONS)
        for name, value in (("alpha", self.alpha), ("up_offset", self.up_offset)):
            if not (_is_number(value) and -math.inf < value < math.inf):
                raise ValueError(f"{name}: expected a finite number, got {value!r}")
        if not (self.limit is None or (_is_number(self.limit) and self.limit > 0)):
            raise ValueError(f"limit: expected None or a positive number, got {self.limit!r}")
        if self.function != "silu" and self.alpha != 1:
            raise ValueError(f"alpha: expected 1 for {self.function}, as only silu has one, got {self.alpha}")


# Pickles name the class by its public path.
Gated.__module__ = "gemm_amax"
Activation = str | Gated | None


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def columns_after(activation: Any, n: int) -> int:
    """Of a product with `n` columns. This is also the check of `activation`."""
    if isinstance(activation, Gated):
        if n % 2:
            raise ValueError(f"activation: a Gated one needs an even N, for pairs of columns, got N = {n}")
        return n // 2
    if not (activation is None or (isinstance(activation, str) and activation in FUNCTIONS)):
        names = ", ".join(map(repr, FUNCTIONS))
        raise ValueError(f"activation: expected None, {names} or a Gated, got {activation!r}")
    return n


def activate(values: torch.Tensor, activation: Activation) -> torch.Tensor:
    return reference.activate(values, as_numbers(activation))


def finish(
    product: torch.Tensor, activation: Activation, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """C and amax from a float32 product, by passes of their own."""
    values = activate(product, activation)
    amax = torch.linalg.vector_norm(values.detach(), torch.inf) if values.numel() else values.new_zeros(())
    return formats.narrow(values, formats.number_of(dtype)), amax


def as_numbers(activation: Activation) -> arguments.Activation:
    """As an op and a kernel take it."""
    if not isinstance(activation, Gated):
        return arguments.Activation(arguments.FUNCTIONS.index(activation or ""), 0, 1.0, math.inf, 0.0)
    limit = math.inf if activation.limit is None else activation.limit
    floats = float(activation.alpha), float(limit), float(activation.up_offset)
    return arguments.Activation(arguments.FUNCTIONS.index(activation.function), 1, *floats)


def from_numbers(numbers: arguments.Activation) -> Activation:
    index, is_gated, alpha, limit, up_offset = numbers
    if not is_gated:
        return arguments.FUNCTIONS[index] or None
    return Gated(
        arguments.FUNCTIONS[index],
        alpha=alpha,
        limit=None if limit == math.inf else limit,
        up_offset=up_offset,
    )
