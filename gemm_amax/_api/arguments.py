"""Checks and conversions of the arguments that several entries take. torch.compile can trace all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from api_base import checks, gate
from gemm_amax._core import formats, validation
from gemm_amax_kernels.config.formats import FORMATS, WIDE, Format

WIDE_DTYPES = tuple(formats.dtype_of(number) for number in WIDE)
PRECISIONS = ("exact", "fast", "invariant")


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


def check_bias(name: str, bias: Any, shape: tuple[int, ...], device: torch.device) -> None:
    if bias is None:
        return
    check_tensor(name, bias, WIDE_DTYPES)
    check_device(name, bias, device)
    if bias.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {tuple(bias.shape)}")


def check_options(format: str, activations: str | None, precision: str) -> None:
    check_format(format)
    if activations is not None:
        checks.one_of(f"activations, for {format} weights", activations, (None, *formats.PARTNERS[format]))
    checks.one_of("precision", precision, PRECISIONS)


def in_autocast_dtype(name: str, input: torch.Tensor) -> torch.Tensor:
    device_type = "cuda" if input.is_cuda else input.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return input
    checks.one_of(name, input.dtype, WIDE_DTYPES, "dtype ")
    return input.to(torch.get_autocast_dtype(device_type))


def is_symbolic(number: float) -> bool:
    """Whether torch.compile is tracing for any value of it."""
    return torch.compiler.is_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(
        number
    )


def check_number(name: str, number: float, is_signed: bool) -> None:
    """Kernels get it as a float32."""
    largest = 3.4028234663852886e38  # not a global, which `dynamic=True` would make symbolic
    if not (-largest if is_signed else 0) <= number <= largest:
        expected = "a finite float32" + ("" if is_signed else " that is not negative")
        raise ValueError(f"{name}: expected {expected}, got {number}")


def check_amax(name: str, value: Any) -> None:
    """A tensor may be NaN or infinite, as the values that it was taken from then are."""
    _check_values(name, value, lambda numbers: numbers < 0, is_signed=False)


def check_factor(name: str, value: Any) -> None:
    _check_values(name, value, lambda numbers: ~numbers.isfinite(), is_signed=True)


def _check_values(
    name: str, value: Any, are_wrong: Callable[[torch.Tensor], torch.Tensor], is_signed: bool
) -> None:
    """Of a number, or of a tensor that the host can read without waiting for a device."""
    if isinstance(value, (int, float)):
        check_number(name, value, is_signed)
    elif _is_floating(value) and value.is_cpu and not gate.is_watched() and gate.inspect([value]):
        numbers = value.detach().float()
        if (wrong := numbers[are_wrong(numbers)]).numel():
            check_number(name, wrong[0].item(), is_signed)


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
