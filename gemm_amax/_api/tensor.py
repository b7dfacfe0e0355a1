"""Tensors that carry their scales, and the function that makes them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad

from api_base import checks, gate, torch_compat
from gemm_amax._api import ops
from gemm_amax._api.arguments import (
    WIDE_DTYPES,
    as_global_scale,
    as_row_values,
    as_scalar,
    check_device,
    check_format,
    check_tensor,
)
from gemm_amax._core import formats, layouts
from gemm_amax_kernels.common.formats import FORMATS, K_GRANULE, Format, ceil_div

_ROUNDINGS = {"rceil": "UP", "floor": "FLOOR"}
_SAVED_VERSION = 1


@dataclass(eq=False, repr=False)
class BlockScaledTensor:
    """Narrow elements, with a scale for each block of them along the last dimension.

    `quantize` and `from_plain` make one. It is stored as the kernels read it, and `data` and `scales` give
    its parts as checkpoints keep them.
    """

    _elements: torch.Tensor
    _blocked_scales: torch.Tensor
    global_scale: torch.Tensor | None
    format: str
    _k: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._elements.shape[:-1], self._k))

    @property
    def device(self) -> torch.device:
        return self._elements.device

    @property
    def data(self) -> torch.Tensor:
        """(..., K) of fp8, or (..., K/2) of packed fp4."""
        element = FORMATS[self.format].element
        stored = self._elements[..., : ceil_div(self._k, formats.per_item(element))]
        return stored.contiguous().view(formats.dtype_of(element))

    @property
    def scales(self) -> torch.Tensor:
        """(..., K/block), in the plain layout."""
        blocking, leading = FORMATS[self.format].blocking, self._elements.shape[:-1]
        blocks = ceil_div(self._k, blocking.size)
        plain = layouts.unblock(self._blocked_scales, 1, math.prod(leading), blocks)
        return plain.reshape(*leading, blocks).contiguous().view(formats.dtype_of(blocking.scale))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        checks.one_of("dtype", dtype, WIDE_DTYPES)
        if self.global_scale is not None:
            gate.check_kind("global_scale", self.global_scale)
        values = ops.dequantize(self._elements, self._blocked_scales, self.global_scale, self.format, dtype)
        return values[..., : self._k].contiguous()

    def to(self, device: torch.device | str | int) -> "BlockScaledTensor":
        checks.require(
            not isinstance(device, torch.dtype), "device", "a device (`dequantize` takes a dtype)", device
        )
        whole = None if self.global_scale is None else self.global_scale.to(device)
        return BlockScaledTensor(
            self._elements.to(device), self._blocked_scales.to(device), whole, self.format, self._k
        )

    @classmethod
    def from_plain(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        global_scale: torch.Tensor | float | None = None,
    ) -> "BlockScaledTensor":
        """From elements and (..., rows, K/block) scales, in their dtypes or uint8. `data` may be shared.

        `global_scale` is one value, or a tensor that broadcasts to (..., rows, 1).
        """
        described = check_format(format)
        k = _check_parts(data, scales, described)
        global_scale = as_global_scale(global_scale, data.shape, data.device)
        elements = data.detach().view(torch.uint8)
        if padding := -k % K_GRANULE // formats.per_item(described.element):
            elements = pad(elements, (0, padding))
        codes = scales.detach().view(torch.uint8).reshape(1, math.prod(scales.shape[:-1]), scales.shape[-1])
        return cls(elements.contiguous(), layouts.block(codes), global_scale, format, k)

    def __repr__(self) -> str:
        return f"BlockScaledTensor({self.format}, shape={tuple(self.shape)}, device={self.device})"

    # What is saved is the plain parts, so that the layout in memory is free to change.
    def __getstate__(self) -> dict[str, Any]:
        parts = {"data": self.data.view(torch.uint8), "scales": self.scales.view(torch.uint8)}
        return {
            "version": _SAVED_VERSION,
            **parts,
            "format": self.format,
            "global_scale": self.global_scale,
            "k": self._k,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _SAVED_VERSION:
            raise RuntimeError(f"a newer gemm-amax saved this BlockScaledTensor (version {state['version']})")
        loaded = self.from_plain(state["data"], state["scales"], state["format"], state["global_scale"])
        vars(self).update(vars(loaded), _k=state["k"])


# Saved files name the class by its public path.
BlockScaledTensor.__module__ = "gemm_amax"
torch.serialization.add_safe_globals([BlockScaledTensor])
torch_compat.register_pytree_node(
    BlockScaledTensor,
    lambda q: ([q._elements, q._blocked_scales, q.global_scale], [q.format, q._k]),
    lambda parts, context: BlockScaledTensor(*parts, *context),
    serialized_type_name="gemm_amax.BlockScaledTensor",
    flatten_with_keys_fn=lambda q: (
        [
            (torch_compat.attribute_key(name), getattr(q, name))
            for name in ("_elements", "_blocked_scales", "global_scale")
        ],
        [q.format, q._k],
    ),
)


def _check_parts(data: torch.Tensor, scales: torch.Tensor, format: Format) -> int:
    """Returns K."""
    check_tensor("data", data, (formats.dtype_of(format.element), torch.uint8))
    check_tensor("scales", scales, (formats.dtype_of(format.blocking.scale), torch.uint8))
    check_device("scales", scales, data.device)
    k = data.shape[-1] * formats.per_item(format.element)
    expected = (*data.shape[:-1], ceil_div(k, format.blocking.size))
    if scales.shape != expected:
        raise ValueError(
            f"scales: expected shape {expected} for {format.name} with K = {k}, got {tuple(scales.shape)}"
        )
    return k


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    rounding: str = "rceil",
    amax: torch.Tensor | float | None = None,
    per_row: bool = False,
) -> BlockScaledTensor:
    """Quantize float32, float16 or bfloat16 along the last dimension.

    `format` is "mxfp8", "mxfp8_e5m2", "mxfp4" or "nvfp4". `rounding` chooses an MX block's scale: "rceil"
    never saturates, and "floor" is the OCP rule. `amax` is max|x| if you have it, as from `gemm`, and saves
    NVFP4 a pass over `x`. `per_row` gives NVFP4 a global scale for each row, as if each were quantized alone;
    `amax` then has one value for each row.
    """
    check_tensor("x", x, WIDE_DTYPES)
    has_global_scale = check_format(format).has_global_scale
    checks.one_of("rounding", rounding, _ROUNDINGS)
    checks.one_of("per_row", per_row, (False, True))
    if amax is not None:
        amax = as_row_values("amax", amax, x) if per_row else as_scalar("amax", amax, x.device)
    elements, scales, whole = ops.quantize(x, format, _ROUNDINGS[rounding], amax, bool(per_row))
    return BlockScaledTensor(elements, scales, whole if has_global_scale else None, format, x.shape[-1])
