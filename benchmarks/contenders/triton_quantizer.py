"""One launch from bfloat16 tokens to DeepGEMM's operand, as an engine has before each product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 128


@triton.jit
def _kernel(
    x: tl.tensor, elements: tl.tensor, scales: tl.tensor, k: tl.tensor, pitch: tl.tensor, block: tl.constexpr
) -> None:
    row, index = tl.program_id(0), tl.program_id(1)
    places = row * k + index * block + tl.arange(0, block)
    values = tl.load(x + places).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-10) / 448
    tl.store(elements + places, (values / scale).to(tl.float8e4nv))
    tl.store(scales + index * pitch + row, scale)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """A column of the scales is contiguous, and starts on a multiple of 16 bytes."""
    m, k = x.shape
    elements = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((k // BLOCK, m + -m % 4), dtype=torch.float32)
    _kernel[m, k // BLOCK](x, elements, scales, k, scales.stride(0), BLOCK, num_warps=1)
    return elements, scales.T[:m]
