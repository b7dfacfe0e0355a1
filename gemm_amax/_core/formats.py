"""Which torch dtypes hold which number formats, and the conversions in plain PyTorch."""

import contextlib
import sys
from typing import Any

import torch

from gemm_amax_kernels.config.formats import BF16, E2M1, E2M1_MAGNITUDES, E4M3, E5M2, E8M0, F16, F32, Number

# By name, because torch.compile in torch 2.8 cannot look up a dataclass.
_DTYPES = {
    F32.name: torch.float32,
    F16.name: torch.float16,
    BF16.name: torch.bfloat16,
    E4M3.name: torch.float8_e4m3fn,
    E5M2.name: torch.float8_e5m2,
    E2M1.name: torch.float4_e2m1fn_x2,
    E8M0.name: torch.float8_e8m0fnu,
}


def dtype_of(number: Number) -> torch.dtype:
    return _DTYPES[number.name]


ELEMENTS = {**{dtype_of(number): number for number in (E4M3, E5M2, E2M1)}, torch.uint8: E2M1}
SCALES = {dtype_of(E8M0): E8M0, torch.uint8: E8M0, torch.int8: E8M0, dtype_of(E4M3): E4M3}
C_DTYPES = {**{dtype_of(number): number for number in (F32, F16, BF16)}, **ELEMENTS}
# The formats of A that go with each format of B.
PARTNERS = {
    "mxfp8": ("mxfp8", "mxfp8_e5m2"),
    "mxfp8_e5m2": ("mxfp8", "mxfp8_e5m2"),
    "mxfp4": ("mxfp4", "mxfp8", "mxfp8_e5m2"),
    "nvfp4": ("nvfp4",),
    "fp8_block": ("fp8_block",),
}


def number_of(dtype: torch.dtype) -> Number:
    return C_DTYPES[dtype]


def _bare(name: str) -> str:
    """The DSL's `Float4E2M1FN`, ml_dtypes' `float4_e2m1fn` and torch's `float4_e2m1fn_x2` are one type."""
    return name.removeprefix("torch.").removesuffix("_x2").replace("_", "").lower()


_BY_NAME = {_bare(str(dtype)): dtype for dtype in C_DTYPES}


def as_torch_dtype(dtype: Any) -> Any:
    """cudnn-frontend also takes the DSL's types, numpy's and their names. Others pass unchanged."""
    name = getattr(dtype, "__name__", None) or str(dtype)
    if isinstance(dtype, str) and (numpy := sys.modules.get("numpy")):
        with contextlib.suppress(TypeError, ValueError):  # numpy has more names, such as "half" and "f4"
            name = str(numpy.dtype(dtype))
    return _BY_NAME.get(_bare(name), dtype)


def per_item(number: Number) -> int:
    """How many values one item of a tensor holds."""
    return 2 if number == E2M1 else 1


def viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.view(dtype)`, by a copy if the widths differ, as torch is then strict about strides."""
    if tensor.dtype.itemsize == dtype.itemsize:
        return tensor.view(dtype)
    shape = (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.itemsize // dtype.itemsize)
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(dtype).view(shape)


def widen(stored: torch.Tensor, number: Number, dtype: torch.dtype) -> torch.Tensor:
    """The values of a tensor. Packed fp4 doubles the last dimension, the low nibble first."""
    if number != E2M1:
        return viewed(stored, dtype_of(number)).to(dtype)
    values = torch.tensor(
        [*E2M1_MAGNITUDES, *(-m for m in E2M1_MAGNITUDES)], dtype=dtype, device=stored.device
    )
    pairs = torch.cartesian_prod(values, values).flip(1)
    return pairs[stored.view(torch.uint8).int()].flatten(-2)


def narrow(values: torch.Tensor, number: Number) -> torch.Tensor:
    """Round float32 to nearest even. fp8 and fp4 saturate. fp4 comes packed, as uint8, with NaN as +6."""
    if number.bits > 8:
        return values.to(dtype_of(number))
    # Whether torch's own casts saturate depends on its version and on the type.
    values = values.clamp(-number.largest, number.largest)
    if number != E2M1:
        return values.to(dtype_of(number))
    values = values.nan_to_num(number.largest)
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) * 8
    for code in range(1, len(E2M1_MAGNITUDES)):
        midpoint = (E2M1_MAGNITUDES[code - 1] + E2M1_MAGNITUDES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def pad(tensor: torch.Tensor, amounts: tuple[int, ...]) -> torch.Tensor:
    """Zeros after the end of each of the last dimensions. In torch 2.8, `F.pad` refuses empty ones."""
    every = (0,) * (tensor.dim() - len(amounts)) + amounts
    padded = tensor.new_zeros([size + amount for size, amount in zip(tensor.shape, every, strict=True)])
    padded[tuple(slice(size) for size in tensor.shape)] = tensor
    return padded
