"""Checks and conversions of the arguments that several entries take. torch.compile can trace all of them."""

from typing import Any

import torch

from api_base import checks, gate
from gemm_amax._core import formats
from gemm_amax_kernels.common.formats import FORMATS, WIDE, Format

WIDE_DTYPES = tuple(formats.dtype_of(number) for number in WIDE)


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


def as_scalar(name: str, value: Any, device: torch.device, move: bool = False) -> torch.Tensor:
    """A 0-d float32 tensor, made without waiting for the device."""
    if isinstance(value, (int, float)):
        if is_symbolic(value):  # `full` would fix it, where arithmetic does not
            return torch.ones((), dtype=torch.float32, device=device) * value
        return torch.full((), value, dtype=torch.float32, device=device)
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() == 1):
        got = (
            f"{value.dtype} of shape {tuple(value.shape)}"
            if isinstance(value, torch.Tensor)
            else type(value).__name__
        )
        raise ValueError(f"{name}: expected a number or a floating-point tensor of one element, got {got}")
    gate.check_kind(name, value)
    if not move:
        check_device(name, value, device)
    return value.detach().to(device, torch.float32).reshape(())
