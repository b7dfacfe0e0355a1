"""Reading quantized weights from checkpoints, bit for bit."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from api_base import checks
from gemm_amax._api.arguments import WIDE_DTYPES
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._core import formats
from gemm_amax.nn import _foreign, _stored
from gemm_amax.nn._checkpoint import Checkpoint
from gemm_amax_kernels.common.formats import FORMATS

_E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
# By the dtypes of the elements and of the scales.
_FORMATS = {
    **{(elements, torch.float8_e4m3fn): "nvfp4" for elements in _FP4_DTYPES},
    **{(elements, scales): "mxfp4" for elements in _FP4_DTYPES for scales in _E8M0_DTYPES},
    **{(torch.float8_e4m3fn, scales): "mxfp8" for scales in _E8M0_DTYPES},
    **{(torch.float8_e5m2, scales): "mxfp8_e5m2" for scales in _E8M0_DTYPES},
}
_MODELOPT_GLOBAL, _INVERSE_GLOBAL = "weight_scale_2", "weight_global_scale"
_OWN = re.compile(f"(weight|gate_up|down)({'|'.join(_stored.SUFFIXES)})")
_GPT_OSS = re.compile(r"(.+)([._])(blocks|scales)")
_GPT_OSS_BLOCK_BYTES = 16
_SECONDS_BEFORE_PROGRESS = 2


class _Source(NamedTuple):
    """The names of one weight's tensors, present or not, and the function that reads them."""

    read: Callable[..., BlockScaledTensor]
    names: tuple[str, ...]


def load_quantized(path: str | os.PathLike[str]) -> dict[str, BlockScaledTensor]:
    """The quantized weights of a safetensors file, folder or index file, on the CPU, by layer name.

    It reads what ModelOpt, compressed-tensors, gpt-oss and `BlockScaledLinear.state_dict` write, without
    requantizing, and leaves out tensors that are not quantized. Any other scheme is a ValueError.
    """
    checks.require(isinstance(path, str | os.PathLike), "path", "a file or folder", type(path).__name__)
    with contextlib.ExitStack() as stack, torch.device("cpu"):
        checkpoint = Checkpoint(Path(path), stack)
        _foreign.check_settings(checkpoint)
        sources = dict(_find_weights(checkpoint))
        used = {name for source in sources.values() for name in source.names}
        _foreign.check_leftovers(checkpoint, sources, used)
        if not sources:
            raise ValueError(f"{path}: has no MXFP8, MXFP4 or NVFP4 weight in a known convention")
        progress = stack.enter_context(
            tqdm(sources.items(), "Loading", unit="layer", disable=None, delay=_SECONDS_BEFORE_PROGRESS)
        )
        weights = {layer: read(checkpoint, *names) for layer, (read, names) in progress}
        from_modelopt = [layer for layer in weights if _prefix(layer) + _MODELOPT_GLOBAL in checkpoint]
        _foreign.check_not_swizzled({sources[layer].names[1]: weights[layer] for layer in from_modelopt})
    return weights


def _prefix(layer: str) -> str:
    return f"{layer}." if layer else ""


def _find_weights(checkpoint: Checkpoint) -> Iterator[tuple[str, _Source]]:
    """Any one tensor gives a weight away, so that reading it can name those that are missing."""
    for name in checkpoint:
        layer, _, attribute = name.rpartition(".")
        prefix = _prefix(layer)
        if match := _OWN.fullmatch(attribute):
            names = tuple(prefix + match[1] + suffix for suffix in _stored.SUFFIXES)
            yield layer if match[1] == "weight" else prefix + match[1], _Source(_read_own, names)
        elif attribute in ("weight_packed", "weight_scale", _MODELOPT_GLOBAL, _INVERSE_GLOBAL) or (
            attribute == "weight" and checkpoint.dtype_name(name) in ("U8", "F4", "F8_E4M3", "F8_E5M2")
        ):
            if prefix + "weight_packed" in checkpoint or prefix + _INVERSE_GLOBAL in checkpoint:
                keys = ("weight_packed", "weight_scale", _INVERSE_GLOBAL)
            else:
                keys = ("weight", "weight_scale", _MODELOPT_GLOBAL)
            yield layer, _Source(_read_linear, tuple(prefix + key for key in keys))
        elif (match := _GPT_OSS.fullmatch(name)) and checkpoint.dtype_name(name) in ("U8", "F8_E8M0"):
            stem = match[1] + match[2]
            yield match[1], _Source(_read_gpt_oss, (stem + "blocks", stem + "scales"))


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def _get(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    if name not in checkpoint:
        raise ValueError(f"{name}: missing, though the checkpoint has other parts of that quantized weight")
    return checkpoint[name]


def _read_own(checkpoint: Checkpoint, header: str, *others: str) -> BlockScaledTensor:
    return _stored.read(checkpoint, header.removesuffix(_stored.HEADER))


def _read_linear(
    checkpoint: Checkpoint, elements_name: str, scales_name: str, global_name: str
) -> BlockScaledTensor:
    """ModelOpt and compressed-tensors differ only in names, and in which way up the global scale is."""
    elements, scales = _get(checkpoint, elements_name), _get(checkpoint, scales_name)
    format = _FORMATS.get((elements.dtype, scales.dtype))
    if format is None or elements.dim() < 2:
        raise ValueError(
            f"{scales_name}: unknown convention; {_describe(scales)}, for {elements_name} in "
            f"{_describe(elements)}, is not MXFP8, MXFP4 or NVFP4"
        )
    k, block = elements.shape[-1] * formats.per_item(FORMATS[format].element), FORMATS[format].blocking.size
    checks.require(k % block == 0, elements_name, f"whole blocks of {block} for {format}", f"K = {k}")
    shape = (*elements.shape[:-1], k // block)
    expected = f"shape {shape}, a plain (not swizzled) {format} scale for every {block} elements"
    checks.require(scales.shape == shape, scales_name, expected, tuple(scales.shape))
    if FORMATS[format].has_global_scale:
        return BlockScaledTensor.from_plain(elements, scales, format, _global_scale(checkpoint, global_name))
    checks.require(global_name not in checkpoint, global_name, f"no global scale for {format}", "one")
    return BlockScaledTensor.from_plain(elements, scales, format)


def _global_scale(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    stored = _get(checkpoint, name)
    is_number = stored.numel() == 1 and stored.dtype in WIDE_DTYPES
    checks.require(is_number, name, "one floating-point number", _describe(stored))
    factor = 1 / stored.float() if name.endswith(_INVERSE_GLOBAL) else stored.float()
    checks.require(0 <= factor.item() < torch.inf, name, "a finite, positive scale", stored.item())
    return factor


def _read_gpt_oss(checkpoint: Checkpoint, blocks_name: str, scales_name: str) -> BlockScaledTensor:
    blocks, scales = _get(checkpoint, blocks_name), _get(checkpoint, scales_name)
    fits = blocks.dtype == torch.uint8 and blocks.dim() >= 3 and blocks.shape[-1] == _GPT_OSS_BLOCK_BYTES
    expected = f"torch.uint8 of shape (..., N, K/32, {_GPT_OSS_BLOCK_BYTES})"
    checks.require(fits, blocks_name, expected, _describe(blocks))
    fits = scales.dtype in _E8M0_DTYPES and scales.shape == blocks.shape[:-1]
    checks.require(fits, scales_name, f"torch.uint8 of shape {tuple(blocks.shape[:-1])}", _describe(scales))
    return BlockScaledTensor.from_plain(blocks.flatten(-2), scales, "mxfp4")
