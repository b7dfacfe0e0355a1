"""dY·W, the input's gradient, from the parts of a stored weight.

It runs on (grad, b, offs, sfb, b_global): (T, N), (N, K) with no `offs` or (E, N, K), and gives (T, K) with
K's padding, in grad's dtype. Rows past the last end are zeros.
"""

import torch
from torch import Tensor

from api_base import checks, gate
from api_base.device import CPU, Device
from api_base.gate import Passed
from api_base.tensors import ALIGNMENT, TensorDesc, aligned, describe, padded_line
from gemm_amax import _routes
from gemm_amax._api import batching, quantizers
from gemm_amax._api.arguments import WIDE_DTYPES
from gemm_amax._api.parts import Parts
from gemm_amax._api.product import extent_of
from gemm_amax._core import formats
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import (
    Amax,
    Buffers,
    Epilogue,
    Extent,
    GemmProblem,
    Grouping,
    Operand,
    ProductStrides,
)
from gemm_amax_kernels.config.arguments import Bytes, Sizes, Strides
from gemm_amax_kernels.config.formats import ATOM_ROWS, BF16, FORMATS

SLAB_BYTES = 2**26  # of a weight that is dequantized for cuBLAS


@torch.no_grad()
def multiply(passed: Passed, format: str) -> Tensor:
    grad, b, offs, sfb, b_global = passed[0]
    weights = Parts.checked("b", b, sfb, b_global, format=format)
    _check(*map(describe, passed[1][:3]))
    device = _routes.supported_device(b.device, "the backward pass")
    if not (grad.numel() and b.numel()):
        return grad.new_zeros((len(grad), weights.k))
    extent = extent_of(describe(passed[1][4]), is_of_experts=offs is not None)
    if offs is None:
        is_as_kernels_take_it = grad.dtype == torch.bfloat16 and extent != Extent.EACH_ROW
        c = _by_a_kernel(grad, weights, extent, None, grad.dtype, device) if is_as_kernels_take_it else None
        return _by_dequantizing(grad, weights) if c is None else c
    if device.arch != CPU:
        return _by_groups_on_a_gpu(grad, weights, extent, offs.contiguous(), device)
    c = grad.new_zeros((len(grad), weights.k))
    for expert, rows in batching.on_the_host(offs, len(grad)):
        c[rows] = _by_dequantizing(grad[rows], weights.take(expert))
    return c


def _check(grad: TensorDesc, b: TensorDesc, offs: TensorDesc | None) -> None:
    checks.require(len(b.shape) == 2 + (offs is not None), "b", "a matrix, or one for each end", b.shape)
    checks.dtype("grad", grad, WIDE_DTYPES)
    checks.shape("grad", grad, (grad.shape[0], b.shape[-2]))
    checks.same_device({"b": b, "grad": grad} | ({} if offs is None else {"offs": offs}))
    if offs is not None:
        checks.dtype("offs", offs, (torch.int32,))
        checks.shape("offs", offs, b.shape[:1])


def _by_dequantizing(grad: Tensor, weights: Parts) -> Tensor:
    """A slab at a time. If there are several, their sums are added in float32."""

    def dense(some: Parts) -> Tensor:
        assert some.format
        return quantizers.dequantize(gate.admit(["b"] * 3, some[:3]), some.format, grad.dtype)

    step = max(1, SLAB_BYTES // (ATOM_ROWS * weights.k * grad.itemsize)) * ATOM_ROWS
    with torch.autocast(grad.device.type, enabled=False):
        if grad.shape[1] <= step:
            return grad @ dense(weights)
        sums = grad.new_zeros((len(grad), weights.k), dtype=torch.float32)
        for rows in (slice(first, first + step) for first in range(0, grad.shape[1], step)):
            sums += grad[:, rows] @ dense(weights.take(rows))
    return sums.to(grad.dtype)


def _by_groups_on_a_gpu(grad: Tensor, weights: Parts, extent: Extent, offs: Tensor, device: Device) -> Tensor:
    """The kernels take bfloat16. Any other gradient goes through them in two parts, which keep 16 bits."""

    def product(a: Tensor, dtype: torch.dtype) -> Tensor:
        if (c := _by_a_kernel(a, weights, extent, offs, dtype, device)) is None:
            raise NotImplementedError(f"the sizes {tuple(weights.elements.shape)} are beyond the kernels")
        return c

    values = grad
    if (whole := weights.whole) is not None and extent == Extent.EACH_ROW:  # so along the sum
        experts = batching.expert_of_each_row(batching.sensible_ends(offs, len(grad)), len(grad))
        factors = whole.expand(*weights.elements.shape[:-1], 1)[..., 0]
        values = factors.index_select(0, experts.clamp_(max=len(offs) - 1)).mul_(grad)
        weights, extent = weights._replace(whole=None), Extent.ABSENT
    high = values.bfloat16()
    if grad.dtype == torch.bfloat16:
        return product(high, grad.dtype)
    low = (values.float() - high).bfloat16()
    return product(high, torch.float32).add_(product(low, torch.bfloat16)).to(grad.dtype)


def _by_a_kernel(
    a: Tensor, weights: Parts, extent: Extent, offs: Tensor | None, dtype: torch.dtype, device: Device
) -> Tensor | None:
    b, sfb, whole, format = weights
    sizes = Sizes(len(a), weights.k, a.shape[1], 1 if offs is None else len(b))
    if not (plan := remember(_plan, sizes, format, extent, offs is not None, dtype, device)):
        return None
    if padding := -sizes.k % (ALIGNMENT // a.itemsize):
        a = formats.pad(a, (padding,))
    c, whole = a.new_empty(sizes[:2], dtype=dtype), whole if whole is None else whole.contiguous()
    plan.run(Buffers(c, None, aligned(a), aligned(b), None, sfb, b_global=whole, ends=offs))
    return c


def _plan(
    sizes: Sizes, format: str, b_global: Extent, has_groups: bool, dtype: torch.dtype, device: Device
) -> Plan | None:
    (m, n, k, _), b, output = sizes, Operand.of(FORMATS[format]).transposed(), formats.number_of(dtype)
    lines = ((padded_line(2 * k), m), (n * b.number.bits // 8, k), (n * output.bits // 8, m))
    strides = ProductStrides(*(Strides(Bytes(line), Bytes(line * rows)) for line, rows in lines))
    epilogue, groups = Epilogue(output, Amax.UNWANTED, b_global=b_global), Grouping() if has_groups else None
    problem = GemmProblem(sizes, strides, Operand(BF16), b, epilogue, groups=groups)
    return _routes.planner(device.arch, problem).find(problem, device)
