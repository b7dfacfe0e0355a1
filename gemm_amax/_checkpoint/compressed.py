"""A weight as compressed-tensors or DeepSeek keeps it, which is how `save_pretrained` writes it if it can."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from api_base import checks
from gemm_amax._checkpoint.conventions import INVERSE_GLOBAL
from gemm_amax._checkpoint.readers import E8M0_ONE, inverted
from gemm_amax._tensor.tensor import BlockScaledTensor, scale_bytes
from gemm_amax_kernels.config.formats import FORMATS, FP8_BLOCK, ceil_div

_NAMES = {
    "nvfp4": ("weight_packed", "weight_scale", INVERSE_GLOBAL),
    "mxfp4": ("weight_packed", "weight_scale"),
    "mxfp8": ("weight", "weight_scale"),
    "fp8_block": ("weight", "weight_scale_inv"),
}


class Compressed(NamedTuple):
    scheme: str  # a format, "fp8_tensor" or "fp8_channel"
    tensors: dict[str, Tensor]
    global_scale: float | None = None  # NVFP4's, which its stored inverse only comes close to


def write(weight: BlockScaledTensor) -> Compressed | None:
    """Of an (N, K) weight on the CPU. None if the convention cannot hold its values."""
    format, whole, codes = weight.format, weight.global_scale, scale_bytes(weight)
    if format == FP8_BLOCK.name:
        return _write_squares(weight)
    if whole is not None and len(whole.unique()) == 1:
        whole = whole.flatten()[:1]
    if format == "mxfp8" and whole is not None and bool((codes == E8M0_ONE).all()):
        scheme = "fp8_tensor" if whole.dim() == 1 else "fp8_channel"
        return Compressed(scheme, {"weight": weight.data, "weight_scale": whole.clone()})
    if format not in _NAMES or weight.shape[1] % FORMATS[format].blocking.size:
        return None
    elements = weight.data if format == "mxfp8" else weight.data.view(torch.uint8)
    if not FORMATS[format].has_global_scale:
        tensors = dict(zip(_NAMES[format], (elements, codes), strict=True))
        return Compressed(format, tensors) if whole is None else None
    whole = torch.ones(1) if whole is None else whole
    if whole.dim() != 1 or not 0 < 1 / whole < torch.inf:
        return None
    tensors = dict(zip(_NAMES[format], (elements, weight.scales, 1 / whole), strict=True))
    return Compressed(format, tensors, whole.item())


def _write_squares(weight: BlockScaledTensor) -> Compressed | None:
    """transformers works out a block's size from the count of scales, where that divides the weight's."""
    scales = weight.scales
    grid = scales[:: FP8_BLOCK.size].clone()
    if weight.global_scale is not None or not torch.equal(_by_row(grid, len(scales)), scales):
        return None
    sides = zip(weight.shape, grid.shape, strict=True)
    if any(count > 1 and size % count == 0 and size % FP8_BLOCK.size for size, count in sides):
        return None
    return Compressed(weight.format, dict(zip(_NAMES[weight.format], (weight.data, grid), strict=True)))


def _by_row(grid: Tensor, rows: int) -> Tensor:
    expected = f"a row of scales for every {FP8_BLOCK.size} of the {rows} rows"
    checks.require(len(grid) == ceil_div(rows, FP8_BLOCK.size), "scales", expected, tuple(grid.shape))
    return grid.float().repeat_interleave(FP8_BLOCK.size, 0)[:rows]


def pop_weight(state: dict[str, Any], prefix: str, format: str) -> BlockScaledTensor | None:
    """Take a weight of `format` out of `state`, if that has just the tensors that `write` gives."""
    names = [prefix + name for name in _NAMES.get(format, ())]
    if not names or {name for name in state if name.startswith(prefix + "weight")} != set(names):
        return None
    elements, scales, *inverse = map(state.pop, names)
    whole = inverted(names[-1], inverse[0].float(), None) if inverse else None
    try:
        whole = None if whole is None else whole.reshape(())
        scales = _by_row(scales, len(elements)) if format == FP8_BLOCK.name else scales
        return BlockScaledTensor.from_plain(elements, scales, format, whole)
    except (ValueError, RuntimeError, TypeError) as error:
        writer = "an FP8 checkpoint" if format == FP8_BLOCK.name else "compressed-tensors"
        raise ValueError(f"{names[0]}: expected {format} as {writer} keeps it ({error})") from error
