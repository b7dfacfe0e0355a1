"""What `gemm` applies to the sums before amax is taken: global scales, alpha and bias."""

import functools
from typing import Any, NamedTuple

import torch

from gemm_amax import _formats
from gemm_amax_kernels.common.arguments import Affine, Bytes
from gemm_amax_kernels.common.formats import OUTPUTS

_BIAS_TYPES = {_formats.dtype_of(number): index for index, number in enumerate(OUTPUTS)}


class Terms(NamedTuple):
    """Contiguous, and float32 but for the bias. `alpha` has one element, or one for each column."""

    a_global: torch.Tensor | None
    b_global: torch.Tensor | None
    factor: float
    alpha: torch.Tensor | None
    bias: torch.Tensor | None

    def apply(self, sums: torch.Tensor) -> torch.Tensor:
        """In PyTorch, with the roundings of the kernels. float64 stands in for their fused multiply-add."""
        scale = sums.new_ones(())
        for factor in (self.a_global, self.b_global, self.factor, self.alpha):
            scale = scale if factor is None else scale * factor
        return (sums.double() * scale + (0.0 if self.bias is None else self.bias)).float()


def _address(tensor: torch.Tensor | None) -> Bytes:
    return Bytes(0 if tensor is None else tensor.data_ptr())


@functools.cache
def _inactive() -> Any:
    import tvm_ffi

    return tvm_ffi.convert(Affine())


def as_argument(terms: Terms | None) -> Any:
    """The kernels' `Affine`."""
    if terms is None:
        return _inactive()
    a_global, b_global, factor, alpha, bias = terms
    if a_global is b_global is alpha is bias is None and factor == 1:
        return _inactive()
    alpha_step = int(alpha is not None and alpha.numel() > 1)
    bias_type = 0 if bias is None else _BIAS_TYPES[bias.dtype]
    return Affine(
        1,
        factor,
        _address(a_global),
        _address(b_global),
        _address(alpha),
        alpha_step,
        _address(bias),
        bias_type,
    )
