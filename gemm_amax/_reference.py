"""The operator in plain PyTorch. It defines the result, and is the back end for CPU tensors."""

import torch

from gemm_amax import _formats, _scales
from gemm_amax_kernels.common.formats import Blocking, ceil_div


def dequantize(elements: torch.Tensor, scales: torch.Tensor, blocking: Blocking) -> torch.Tensor:
    """(L, rows, K) values from (rows, K, L) elements. float64 holds any element times any scale."""
    values = _formats.widen(elements.permute(2, 0, 1), _formats.ELEMENTS[elements.dtype], torch.float64)
    batches, rows, k = values.shape
    codes = _scales.unblock(scales, batches, rows, ceil_div(k, blocking.size))
    factors = _formats.widen(codes, blocking.scale, torch.float64)
    return values * factors.repeat_interleave(blocking.size, dim=2)[..., :k]


def multiply(
    a: torch.Tensor, b: torch.Tensor, sfa: torch.Tensor, sfb: torch.Tensor, blocking: Blocking
) -> torch.Tensor:
    """(L, M, N) in float32."""
    return (dequantize(a, sfa, blocking) @ dequantize(b, sfb, blocking).mT).float()


def store(product: torch.Tensor, c: torch.Tensor, amax: torch.Tensor) -> None:
    """Round `product` into `c`, and merge its largest magnitude into `amax`."""
    rounded = _formats.narrow(product, _formats.OUTPUTS[c.dtype])
    c.view(rounded.dtype).copy_(rounded.permute(1, 2, 0))
    amax.copy_(torch.maximum(amax, product.abs().max()))
