"""The products of tensors that carry their scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from api_base import checks, gate
from api_base.tensors import is_aligned
from gemm_amax._api import backward, gradients, ops, output, product
from gemm_amax._api.activation import Activation, as_numbers, finish
from gemm_amax._api.arguments import (
    PRECISIONS,
    WIDE_DTYPES,
    as_scalar,
    check_bias,
    check_device,
    check_number,
    check_tensor,
    is_symbolic,
)
from gemm_amax._core.formats import PARTNERS
from gemm_amax._tensor.tensor import BlockScaledTensor

_PLAIN_DTYPES = (torch.bfloat16, torch.float16)


def gemm(
    a: BlockScaledTensor | torch.Tensor,
    b: BlockScaledTensor,
    *,
    bias: torch.Tensor | None = None,
    alpha: torch.Tensor | float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    precision: str = "exact",
    out: torch.Tensor | None = None,
    activation: Activation = None,
    out_format: str | None = None,
    out_amax: torch.Tensor | float | None = None,
) -> tuple[Any, torch.Tensor]:
    """Return C = activation(alpha · (a @ b.mT) + bias), and max|C| before it is rounded, as a 0-d float32.

    `a` is (..., K), block-scaled or plain 16-bit, and `b` is (N, K); or they are (..., M, K) and (..., N, K).
    `alpha` is a number, or a tensor of 1 or N elements. `precision="fast"` permits a relative error of 1e-3
    where that gains speed. `out`, if given, receives C in its own dtype.

    `activation` is "relu", "relu2", "gelu", "gelu_tanh", "silu", or a `Gated`, which halves N. With
    `out_format`, C is a `BlockScaledTensor`. NVFP4 then needs `out_amax`, above which values saturate.

    A C of 16 or 32 bits passes gradients to a plain `a` and to `bias`. A backward pass that needs any other
    gradient raises.
    """
    _check_operands(a, b)
    n, device = b._elements.shape[-2], b.device
    sources = gradients.sources(a=a, b=b, bias=bias, alpha=alpha, out_amax=out_amax)
    if sources or activation is not None or out_format is not None or out_amax is not None:
        wanted = output.Output(activation, out_dtype, out_format, out_amax, out)
        wanted = output.check(wanted, (*a.shape[:-1], n), device)
        check_bias("bias", bias, (n,), device)
        arguments = (a, b, None, bias, alpha, precision, wanted)
        return output.deliver(_in_graph(*arguments, sources) if sources else _fused(*arguments), out)
    checks.one_of("precision", precision, PRECISIONS)
    checks.one_of("out_dtype", out_dtype, output.DTYPES)
    if out is not None:
        output.check_out(out, (*a.shape[:-1], n), device)
        out_dtype = out.dtype
    left, sfa, a_format, a_global = _parts(a)
    factor, alpha = _split_alpha(alpha, n, device)
    check_bias("bias", bias, (n,), device)
    sfb, b_global = b._blocked_scales, b.global_scale
    tensors = (left, b._elements, sfa, sfb, a_global, b_global, alpha, bias)

    if gate.is_watched() or not (passed := gate.inspect(tensors)):
        _check_global_scales(a_global, b_global)
        parts = (sfa, a_format, sfb, b.format, a_global, b_global, factor, alpha, bias)
        c, amax = ops.gemm(left, b._elements, out_dtype, precision, *parts)
    else:
        target = out if out is not None and _is_free_for_c(out, tensors) else None
        c, amax = product.gemm(passed, out_dtype, precision, a_format, b.format, factor, target)
        if c is out:
            increment_version(out)
    return output.deliver((c, amax), out)


def grouped_gemm(
    a: BlockScaledTensor | torch.Tensor,
    b: BlockScaledTensor,
    offs: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    alpha: torch.Tensor | float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    precision: str = "exact",
    out: torch.Tensor | None = None,
    activation: Activation = None,
    out_format: str | None = None,
    out_amax: torch.Tensor | float | None = None,
) -> tuple[Any, torch.Tensor]:
    """`gemm` of the rows `offs[e - 1]:offs[e]` of a (T, K) `a` with expert `e` of an (E, N, K) `b`.

    `offs` is E int32 on the device, and `bias` is (E, N). Rows past the last end are zeros in C. Ends that
    fall or leave [0, T] are clamped on a GPU, where the host never reads them, and are an error on the CPU.
    """
    _check_groups(a, b, offs)
    (experts, n, _), device = b.shape, b.device
    wanted = output.Output(activation, out_dtype, out_format, out_amax, out)
    wanted = output.check(wanted, (a.shape[0], n), device)
    check_bias("bias", bias, (experts, n), device)
    sources = gradients.sources(a=a, b=b, bias=bias, alpha=alpha, out_amax=out_amax)
    arguments = (a, b, offs, bias, alpha, precision, wanted)
    return output.deliver(_in_graph(*arguments, sources) if sources else _fused(*arguments), out)


def _in_graph(
    a: Any,
    b: BlockScaledTensor,
    offs: Any,
    bias: Any,
    alpha: Any,
    precision: str,
    wanted: output.Output,
    sources: gradients.Sources,
) -> tuple[Any, torch.Tensor]:
    """Each of the `sources` either gets its gradient, or makes the backward pass raise."""
    x = None if isinstance(a, BlockScaledTensor) else a
    is_wide = wanted.format is None and wanted.dtype in WIDE_DTYPES
    served = (("bias",) if x is None else ("bias", "a")) if is_wide else ()
    refused = [source for source in sources if source[0] not in served]
    has_gradient = len(refused) < len(sources)
    is_apart = has_gradient and wanted.activation is not None  # Its derivative needs the values before it.

    options = {"bias": bias, "alpha": alpha, "precision": precision, "out_dtype": torch.float32}
    if not is_apart:
        options |= {"activation": wanted.activation, "out_dtype": wanted.dtype}
        options |= {"out_format": wanted.format, "out_amax": wanted.bound}
    with torch.no_grad():
        c, amax = gemm(a, b, **options) if offs is None else grouped_gemm(a, b, offs, **options)

    if has_gradient:
        factor, columns = _split_alpha(alpha, b._elements.shape[-2], b.device)
        # float16 might not hold a gradient of another type, or what alpha makes of it.
        dtype = torch.bfloat16 if x is not None and x.dtype == torch.bfloat16 else None
        c = backward.attach(c, x, b, bias, offs, factor if columns is None else columns, dtype)
    if is_apart:
        c, amax = finish(c, wanted.activation, wanted.dtype)
    who = "gemm" if offs is None else "grouped_gemm"
    return gradients.refusing(c, refused, who), gradients.refusing(amax, sources, f"{who}'s amax")


def _fused(
    a: Any, b: BlockScaledTensor, offs: Any, bias: Any, alpha: Any, precision: str, wanted: output.Output
) -> tuple[Any, torch.Tensor]:
    """By the op that has groups and the whole epilogue."""
    checks.one_of("precision", precision, PRECISIONS)
    n = b._elements.shape[-2]
    factor, alpha = _split_alpha(alpha, n, b.device)
    left, sfa, a_format, a_global = _parts(a)
    _check_global_scales(a_global, b.global_scale)
    parts = (sfa, a_format, b._blocked_scales, b.format, a_global, b.global_scale, factor, alpha, bias, offs)
    options = (wanted.bound, wanted.dtype, wanted.format, precision, *as_numbers(wanted.activation))
    return output.from_parts(ops.fused_gemm(left, b._elements, *parts, *options), wanted, n)


def _parts(a: BlockScaledTensor | torch.Tensor) -> tuple[torch.Tensor, Any, str | None, Any]:
    if isinstance(a, BlockScaledTensor):
        return a._elements, a._blocked_scales, a.format, a.global_scale
    return a, None, None, None


def _is_free_for_c(out: torch.Tensor, inputs: Sequence[torch.Tensor | None]) -> bool:
    if out.requires_grad or not gate.inspect([out]) or not is_aligned(out):
        return False
    storages = [each.untyped_storage().data_ptr() for each in inputs if each is not None]
    return out.untyped_storage().data_ptr() not in storages


def _check_kinds(a: Any, b: Any) -> None:
    if not isinstance(b, BlockScaledTensor):
        raise ValueError(f"b: expected a BlockScaledTensor, as from quantize(), got {type(b).__name__}")
    if not isinstance(a, BlockScaledTensor):
        check_tensor("a", a, _PLAIN_DTYPES)
    elif a.format not in PARTNERS[b.format]:
        raise ValueError(f"a: expected a format that goes with b's {b.format}, got {a.format}")
    check_device("a", a, b.device)


def _check_operands(a: Any, b: Any) -> None:
    _check_kinds(a, b)
    a_shape, b_shape = a.shape, b.shape
    if len(b_shape) < 2:
        raise ValueError(f"b: expected shape (N, K) or (..., N, K), got {tuple(b_shape)}")
    if a_shape[-1] != b_shape[-1]:
        raise ValueError(f"a: expected the K of b, {b_shape[-1]}, got K = {a_shape[-1]}")
    if len(b_shape) > 2 and a_shape[:-2] != b_shape[:-2]:
        raise ValueError(
            f"a: expected the batch dimensions of b, {tuple(b_shape[:-2])}, got shape {tuple(a_shape)}"
        )


def _check_groups(a: Any, b: Any, offs: Any) -> None:
    _check_kinds(a, b)
    if b.ndim != 3:
        raise ValueError(f"b: expected shape (E, N, K), got {tuple(b.shape)}")
    if a.ndim != 2 or a.shape[1] != b.shape[2]:
        raise ValueError(f"a: expected shape (T, {b.shape[2]}), with the K of b, got {tuple(a.shape)}")
    check_tensor("offs", offs, (torch.int32,))
    check_device("offs", offs, b.device)
    if offs.shape != b.shape[:1]:
        raise ValueError(f"offs: expected shape ({b.shape[0]},), an end an expert, got {tuple(offs.shape)}")


def _check_global_scales(a_global: Any, b_global: Any) -> None:
    for name, tensor in (("a.global_scale", a_global), ("b.global_scale", b_global)):
        if tensor is not None:
            gate.check_kind(name, tensor)


def _split_alpha(alpha: Any, n: int, device: torch.device) -> tuple[float, torch.Tensor | None]:
    """A number travels with the launch, and a tensor is read by the kernel."""
    if alpha is None:
        return 1.0, None
    if isinstance(alpha, (int, float)):
        check_number("alpha", alpha, is_signed=True)
        # As an op's argument, a number that changes would cost a compile for each value.
        return (1.0, as_scalar("alpha", alpha, device)) if is_symbolic(alpha) else (float(alpha), None)
    if not (isinstance(alpha, torch.Tensor) and alpha.is_floating_point()):
        got = alpha.dtype if isinstance(alpha, torch.Tensor) else type(alpha).__name__
        raise ValueError(f"alpha: expected a number or a floating-point tensor, got {got}")
    gate.check_kind("alpha", alpha)
    check_device("alpha", alpha, device)
    if alpha.numel() != 1 and (alpha.numel() != n or alpha.shape[-1] != n):
        raise ValueError(
            f"alpha: expected one element, or one for each of {n} columns, got shape {tuple(alpha.shape)}"
        )
    return 1.0, alpha.detach().float().reshape(alpha.numel())
