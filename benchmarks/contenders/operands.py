"""Normally distributed weights, quantized with no help from the code under test."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemm_amax import BlockScaledTensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_SIGN = 8
E8M0_BIAS = 127
ENCODED_AT_ONCE = 2**25  # elements. Encoding takes many times the memory of its result.


@dataclass(frozen=True)
class Format:
    name: str
    element_dtype: torch.dtype
    largest: float
    scale_dtype: torch.dtype
    block: int

    @property
    def key(self) -> str:
        """The library's name for it."""
        return self.name.lower()

    @property
    def is_fp4(self) -> bool:
        return self.element_dtype == torch.float4_e2m1fn_x2

    def nbytes(self, elements: int) -> int:
        return elements // (2 if self.is_fp4 else 1) + elements // self.block


MXFP8 = Format("MXFP8", torch.float8_e4m3fn, 448.0, torch.float8_e8m0fnu, 32)
MXFP4 = Format("MXFP4", torch.float4_e2m1fn_x2, 6.0, torch.float8_e8m0fnu, 32)
NVFP4 = Format("NVFP4", torch.float4_e2m1fn_x2, 6.0, torch.float8_e4m3fn, 16)
FORMATS = (NVFP4, MXFP4, MXFP8)


@dataclass(frozen=True)
class Operand:
    """A matrix, or one for each expert. Its parts are uint8, as torch has few operations on fp8 and fp4."""

    format: Format
    element_bytes: Tensor
    """(..., rows, K), or (..., rows, K/2) for fp4."""
    scale_bytes: Tensor
    """(..., rows, K/block)."""
    values: Tensor
    """(..., rows, K): each element times its scale, which bfloat16 holds exactly."""

    def clone(self) -> "Operand":
        """The stored bytes, at other addresses."""
        return replace(self, element_bytes=self.element_bytes.clone(), scale_bytes=self.scale_bytes.clone())

    def tensor(self) -> BlockScaledTensor:
        one = torch.ones((), device=self.values.device) if self.format == NVFP4 else None
        return BlockScaledTensor.from_plain(self.element_bytes, self.scale_bytes, self.format.key, one)

    def blocked_scales(self) -> Tensor:
        """Contiguous (1, rows/128, K/(4·block), 32, 4, 4)."""
        rows, columns = self.scale_bytes.shape
        padded = torch.nn.functional.pad(self.scale_bytes, (0, -columns % 4, 0, -rows % 128))
        atoms = padded.view(1, padded.shape[0] // 128, 4, 32, padded.shape[1] // 4, 4)
        return atoms.permute(0, 1, 4, 3, 2, 5).contiguous()

    def for_operator(self) -> tuple[Tensor, Tensor]:
        """Elements and scales as `GemmAmax` takes them: a batch of one, last, and the atom view."""
        elements = self.element_bytes[None].permute(1, 2, 0).view(self.format.element_dtype)
        return elements, self.blocked_scales().permute(3, 4, 1, 5, 2, 0).view(self.format.scale_dtype)


def randn(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def random_operand(shape: tuple[int, ...], format: Format, device: torch.device) -> Operand:
    return encode(randn(*shape, device=device), format)


def encode(x: Tensor, format: Format) -> Operand:
    """With MX scales rounded up, and an NVFP4 global scale of 1."""
    runs = x.flatten(0, -2).split(max(ENCODED_AT_ONCE // x.shape[-1], 1))
    parts = zip(*(encode_rows(rows, format, x.new_ones(()).float()) for rows in runs), strict=True)
    return Operand(format, *(torch.cat(part).unflatten(0, x.shape[:-1]) for part in parts))


def rounded(x: Tensor, format: Format | None) -> Tensor:
    """The values of (M, K) activations as a layer multiplies them: each token has its own global scale."""
    if format is None:
        return x
    scale = global_scale(x.float().abs().amax(1, keepdim=True), format)
    return encode_rows(x, format, scale)[2] * scale


def global_scale(amax: Tensor, format: Format) -> Tensor:
    if format != NVFP4:
        return torch.ones_like(amax)
    return _divide(amax, torch.finfo(format.scale_dtype).max * format.largest)


def encode_rows(x: Tensor, format: Format, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of an `Operand`. `scale` is the global one, which the values leave out."""
    blocks = x.contiguous().float().unflatten(1, (-1, format.block))
    ideal = _divide(blocks.abs().amax(-1), format.largest)
    if format == NVFP4:
        limits = torch.finfo(format.scale_dtype)
        scale_bytes, scales = _encode_fp8((ideal / scale).clamp(limits.tiny, limits.max), format.scale_dtype)
    else:
        fractions, exponents = ideal.frexp()
        biased = E8M0_BIAS + exponents - (fractions == 0.5).int()
        scale_bytes, scales = biased.to(torch.uint8), (biased << 23).view(torch.float32)
    factors = scale.reciprocal() / scales
    scaled = (blocks * factors[..., None]).clamp(-format.largest, format.largest).flatten(1)
    codes, elements = _encode_e2m1(scaled) if format.is_fp4 else _encode_fp8(scaled, format.element_dtype)
    return codes, scale_bytes, (elements.view_as(blocks) * scales[..., None]).flatten(1).bfloat16()


def _divide(dividend: Tensor, divisor: float) -> Tensor:
    """Given a Python number, CUDA would multiply by its reciprocal."""
    return dividend / dividend.new_full((), divisor)


# Each encoder gives the stored bytes and the float32 values that they stand for.


def _encode_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    nearest = x.to(dtype)
    return nearest.view(torch.uint8), nearest.float()


def _encode_e2m1(x: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes, size = torch.tensor(E2M1_MAGNITUDES, device=x.device), x.abs()
    ties = (magnitudes[:-1] + magnitudes[1:]) / 2
    below, above = (torch.bucketize(size, ties, right=right, out_int32=True) for right in (False, True))
    nearest = torch.where(below % 2 == 0, below, above)
    codes = nearest.to(torch.uint8) + E2M1_SIGN * x.signbit().to(torch.uint8)
    return codes[:, 0::2] | (codes[:, 1::2] << 4), magnitudes[nearest].copysign(x)
