"""Checks and conversions of the arguments that several entries take. torch.compile can trace all of them."""

from collections.abc import Sequence
from typing import Any

import torch

from api_base import checks, gate
from gemm_amax._core import formats, validation
from gemm_amax_kernels.common.formats import FORMATS, WIDE, Format

WIDE_DTYPES = tuple(formats.dtype_of(number) for number in WIDE)
PRECISIONS = ("exact", "fast")


def check_format(format: Any) -> Format:
    checks.one_of("format", format, FORMATS)
    return FORMATS[format]


def check_tensor(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    gate.check_kind(name, tensor)
    checks.one_of(name, tensor.dtype, dtypes, "dtype ")
    checks.require(tensor.dim() > 0, name, "at least 1 dimension", "a scalar")


def check_device(name: str, tensor: Any, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name}: expected the device of the other arguments, {device}, got {tensor.device}")


def is_symbolic(number: float) -> bool:
    """Whether torch.compile is tracing for any value of it."""
    return torch.compiler.is_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(
        number
    )


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _describe(value: Any) -> str:
    is_tensor = isinstance(value, torch.Tensor)
    return f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else type(value).__name__


def as_scalar(name: str, value: Any, device: torch.device, move: bool = False) -> torch.Tensor:
    """A 0-d float32 tensor, made without waiting for the device."""
    if isinstance(value, (int, float)):
        if is_symbolic(value):  # `full` would fix it, where arithmetic does not
            return torch.ones((), dtype=torch.float32, device=device) * value
        return torch.full((), value, dtype=torch.float32, device=device)
    if not (_is_floating(value) and value.numel() == 1):
        expected = "a number or a floating-point tensor of one element"
        raise ValueError(f"{name}: expected {expected}, got {_describe(value)}")
    gate.check_kind(name, value)
    if not move:
        check_device(name, value, device)
    return value.detach().to(device, torch.float32).reshape(())


def as_global_scale(value: Any, shape: Sequence[int], device: torch.device) -> torch.Tensor | None:
    """For a tensor of this shape: None, 0-d if it is one value, or else broadcasting to (..., rows, 1)."""
    if value is None:
        return None
    if isinstance(value, (int, float)) or (_is_floating(value) and value.numel() == 1):
        return as_scalar("global_scale", value, device, move=True)
    if not (_is_floating(value) and validation.broadcasts_to_rows(value.shape, shape)):
        expected = f"a number, or a floating-point tensor that broadcasts to {(*shape[:-1], 1)}"
        raise ValueError(f"global_scale: expected {expected}, got {_describe(value)}")
    gate.check_kind("global_scale", value)
    return value.detach().to(device, torch.float32)


def as_row_values(name: str, value: Any, x: torch.Tensor) -> torch.Tensor:
    """float32 of shape (..., rows, 1), from one value for each row of `x`."""
    rows = tuple(x.shape[:-1])
    if not (_is_floating(value) and tuple(value.shape) == (rows if value.dim() < x.dim() else (*rows, 1))):
        expected = f"a floating-point tensor of shape {rows} or {(*rows, 1)}, one value for each row"
        raise ValueError(f"{name}: expected {expected}, got {_describe(value)}")
    gate.check_kind(name, value)
    check_device(name, value, x.device)
    return value.detach().float().reshape(*rows, 1)
