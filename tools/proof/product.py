"""What C should be, in PyTorch, from the bytes of the operands. It shares no code with the kernel.

sentryward traces this into an expression and never sees data, so it is written in the operations that it
can trace: no tables, and no dtypes for fp4 or e8m0.
"""

import torch
from torch import Tensor

# In the order of `formats.OUTPUTS`, which `output` indexes.
OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def decode_e2m1(pairs: Tensor) -> Tensor:
    """The low nibble is the first element."""
    codes = torch.stack([pairs & 0xF, pairs >> 4], dim=-1).reshape(*pairs.shape[:-1], -1)
    exponent, fraction = (codes >> 1) & 3, (codes & 1).float() * 0.5
    magnitude = torch.where(exponent == 0, fraction, torch.exp2(exponent.float() - 1) * (1 + fraction))
    return torch.where((codes & 8) != 0, -magnitude, magnitude)


def decode_ue8m0(codes: Tensor) -> Tensor:
    return torch.where(codes == 0xFF, torch.nan, torch.exp2(codes.float() - 127))


def decode_ue4m3(codes: Tensor) -> Tensor:
    exponent, mantissa = (codes >> 3) & 0xF, (codes & 7).float()
    value = torch.where(exponent == 0, mantissa / 512, torch.exp2(exponent.float() - 7) * (1 + mantissa / 8))
    return torch.where((codes & 0x7F) == 0x7F, torch.nan, value)


def scale_index(rows: int, blocks: int, device: torch.device) -> Tensor:
    """Atoms of 128 rows × 4 blocks follow each other along K. Each is [row % 32][row // 32][block]."""
    row = torch.arange(rows, device=device).unsqueeze(1)
    block = torch.arange(blocks, device=device).unsqueeze(0)
    atom = row // 128 * ((blocks + 3) // 4) + block // 4
    return atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def dequantize(elements: Tensor, scales: Tensor, k_major: bool, block_size: int, e8m0: bool) -> Tensor:
    elements = elements if k_major else elements.transpose(1, 2)
    values = decode_e2m1(elements) if elements.dtype == torch.uint8 else elements.float()
    l, rows, k = values.shape
    codes = scales[:, scale_index(rows, k // block_size, scales.device)]
    factors = decode_ue8m0(codes) if e8m0 else decode_ue4m3(codes)
    return (values.reshape(l, rows, -1, block_size) * factors.unsqueeze(-1)).reshape(l, rows, k)


def product(
    a: Tensor,
    b: Tensor,
    sfa: Tensor,
    sfb: Tensor,
    a_k_major: bool,
    b_k_major: bool,
    block_size: int,
    e8m0: bool,
    output: int,
) -> Tensor:
    """Tensors come batch first, in the order of memory. Only numbers can be passed beside them."""
    left = dequantize(a, sfa, a_k_major, block_size, e8m0)
    right = dequantize(b, sfb, b_k_major, block_size, e8m0)
    return (left @ right.transpose(1, 2)).to(OUTPUT_DTYPES[output])
