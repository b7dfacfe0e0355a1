"""Normally distributed matrices, quantized with no help from the code under test."""

from dataclasses import dataclass, replace

import torch

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_SIGN = 8
E8M0_BIAS = 127


@dataclass(frozen=True)
class Format:
    name: str
    element_dtype: torch.dtype
    largest: float
    scale_dtype: torch.dtype
    block: int

    @property
    def is_fp4(self) -> bool:
        return self.element_dtype == torch.float4_e2m1fn_x2


MXFP8 = Format("MXFP8", torch.float8_e4m3fn, 448.0, torch.float8_e8m0fnu, 32)
MXFP8_E5M2 = Format("MXFP8_E5M2", torch.float8_e5m2, 57344.0, torch.float8_e8m0fnu, 32)
MXFP4 = Format("MXFP4", torch.float4_e2m1fn_x2, 6.0, torch.float8_e8m0fnu, 32)
NVFP4 = Format("NVFP4", torch.float4_e2m1fn_x2, 6.0, torch.float8_e4m3fn, 16)
FORMATS = (MXFP8, MXFP4, NVFP4)


@dataclass(frozen=True)
class Operand:
    """A K-major matrix. Its parts are kept as uint8, since torch has few operations on narrow dtypes."""

    format: Format
    element_bytes: torch.Tensor
    """(rows, K), or (rows, K/2) for fp4."""
    scale_bytes: torch.Tensor
    """The blocked layout: contiguous (1, rows/128, K/(4·block), 32, 4, 4)."""
    values: torch.Tensor
    """(rows, K): each element times its scale, which bfloat16 holds exactly."""

    @property
    def elements(self) -> torch.Tensor:
        return self.element_bytes.view(self.format.element_dtype)

    @property
    def flat_scales(self) -> torch.Tensor:
        return self.scale_bytes.flatten().view(self.format.scale_dtype)

    @property
    def plain_scale_bytes(self) -> torch.Tensor:
        """(rows, K/block)."""
        rows, k = self.values.shape
        padded = self.scale_bytes[0].permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)
        return padded[:rows, : k // self.format.block].contiguous()

    @property
    def stored_bytes(self) -> int:
        return self.element_bytes.nbytes + self.scale_bytes.nbytes

    def first_rows(self, rows: int) -> "Operand":
        atoms = self.scale_bytes[:, : (rows + 127) // 128]
        return Operand(self.format, self.element_bytes[:rows], atoms, self.values[:rows])

    def clone(self) -> "Operand":
        """The stored bytes, at other addresses."""
        return replace(self, element_bytes=self.element_bytes.clone(), scale_bytes=self.scale_bytes.clone())


@dataclass(frozen=True)
class Stack:
    """A matrix for each expert: the parts of an `Operand`, with E in front."""

    format: Format
    element_bytes: torch.Tensor
    plain_scale_bytes: torch.Tensor
    values: torch.Tensor

    @property
    def expert_bytes(self) -> int:
        return self.element_bytes[0].nbytes + self.plain_scale_bytes[0].nbytes


def operator_inputs(a: Operand, b: Operand) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """A, B, SFA and SFB as the operators take them: a batch of one, last, and scales in the atom view."""

    def batched(x: Operand) -> torch.Tensor:
        return x.element_bytes[None].permute(1, 2, 0).view(x.format.element_dtype)

    def atom_view(x: Operand) -> torch.Tensor:
        return x.scale_bytes.permute(3, 4, 1, 5, 2, 0).view(x.format.scale_dtype)

    return batched(a), batched(b), atom_view(a), atom_view(b)


def random_operand(rows: int, k: int, format: Format, device: torch.device) -> Operand:
    blocks = torch.randn(rows, k // format.block, format.block, device=device)
    scale_bytes, scales = _encode_scales(blocks.abs().amax(-1) / format.largest, format)
    scaled = (blocks / scales[..., None]).clamp(-format.largest, format.largest).flatten(1)
    element_bytes, elements = (
        encode_e2m1(scaled) if format.is_fp4 else encode_fp8(scaled, format.element_dtype)
    )
    values = (elements.view_as(blocks) * scales[..., None]).flatten(1)
    return Operand(format, element_bytes, to_blocked(scale_bytes), values.bfloat16())


def random_stack(experts: int, rows: int, k: int, format: Format, device: torch.device) -> Stack:
    """One expert at a time, since encoding takes many times the memory of its result."""
    each = [random_operand(rows, k, format, device) for _ in range(experts)]
    parts = zip(*((x.element_bytes, x.plain_scale_bytes, x.values) for x in each), strict=True)
    return Stack(format, *map(torch.stack, parts))


# Each encoder gives the stored bytes and the float32 values that they stand for.


def _encode_scales(ideal: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    if format.scale_dtype != torch.float8_e8m0fnu:
        return encode_fp8(ideal, format.scale_dtype)
    biased = ideal.log2().ceil().int() + E8M0_BIAS
    return biased.to(torch.uint8), (biased << 23).view(torch.float32)


def encode_fp8(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    rounded = x.to(dtype)
    return rounded.view(torch.uint8), rounded.float()


def encode_e2m1(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=x.device)
    ties = (magnitudes[:-1] + magnitudes[1:]) / 2
    below, above = (torch.bucketize(x.abs(), ties, right=right) for right in (False, True))
    nearest = torch.where(below % 2 == 0, below, above)
    codes = nearest.to(torch.uint8) + E2M1_SIGN * x.signbit().to(torch.uint8)
    return codes[:, 0::2] | (codes[:, 1::2] << 4), magnitudes[nearest].copysign(x)


def to_blocked(plain: torch.Tensor) -> torch.Tensor:
    rows, columns = plain.shape
    padded = torch.nn.functional.pad(plain, (0, -columns % 4, 0, -rows % 128))
    atoms = padded.view(1, padded.shape[0] // 128, 4, 32, padded.shape[1] // 4, 4)
    return atoms.permute(0, 1, 4, 3, 2, 5).contiguous()
