"""A weight as a state_dict keeps it. Files hold this, so whatever was once written must stay readable.

Its four keys share a stem, such as `layer.weight`. Version 1 has no global scale, but for NVFP4's single one.
Version 2 has one in any format: one value, or one for each row or each expert. A weight that has a global
scale is written as version 2. Elements and block scales are bytes, of which a float32 takes four.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

import torch

from api_base import checks
from gemm_amax._api.arguments import check_tensor
from gemm_amax._checkpoint.scales import check_block_scales, check_scales
from gemm_amax._core import formats
from gemm_amax._tensor.tensor import BlockScaledTensor, scale_bytes
from gemm_amax_kernels.config.formats import FORMATS, ceil_div

VERSIONS = (1, 2)
HEADER = "_format"
ELEMENTS = "_elements"
SCALES = "_block_scales"
GLOBAL_SCALE = "_tensor_scale"
SUFFIXES = (HEADER, ELEMENTS, SCALES, GLOBAL_SCALE)


class Header(NamedTuple):
    format: str
    shape: tuple[int, ...]
    has_global_scale: bool
    may_scale_rows: bool
    shard: str | None  # such as "rank 0 of 2", in states that have a rank's share as plain tensors


def names(state: Mapping[str, torch.Tensor], stem: str, has_global_scale: bool) -> list[str]:
    """Of the tensors that a weight needs. `has_global_scale` counts only if `state` has no header to say."""
    if stem + HEADER in state:
        has_global_scale = read_header(state, stem).has_global_scale
    return [stem + suffix for suffix in SUFFIXES if has_global_scale or suffix != GLOBAL_SCALE]


def write_part(
    weight: BlockScaledTensor, suffix: str, shape: tuple[int, ...] | None = None, device: str | None = None
) -> torch.Tensor | None:
    """A copy. `shape` is the whole weight's, if this is one rank's share of it."""
    if suffix == HEADER:  # a tensor too, since safetensors keeps nothing else of a state_dict
        version = 1 if weight.global_scale is None else 2
        text = json.dumps({"version": version, "format": weight.format, "shape": list(shape or weight.shape)})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
    if suffix == GLOBAL_SCALE:
        part = weight.global_scale
    else:
        part = weight.data.view(torch.uint8) if suffix == ELEMENTS else scale_bytes(weight)
    return None if part is None else part.to(part.device if part.is_meta else device, copy=True)


def write(
    weight: BlockScaledTensor, stem: str, shape: tuple[int, ...] | None = None, device: str | None = None
) -> dict[str, torch.Tensor]:
    parts = {stem + suffix: write_part(weight, suffix, shape, device) for suffix in SUFFIXES}
    return {name: part for name, part in parts.items() if part is not None}


def line_lengths(format: str, k: int) -> tuple[int, int]:
    """The bytes of a row's elements, and of its scales."""
    described = FORMATS[format]
    return ceil_div(k, formats.per_item(described.element)), described.blocking.scale_bytes(k)


def read_header(state: Mapping[str, torch.Tensor], stem: str) -> Header:
    name = stem + HEADER
    checks.require(name in state, name, "a tensor", "none of that name")
    check_tensor(name, state[name], (torch.uint8,))
    checks.require(state[name].dim() == 1, name, "the bytes of a text", f"shape {tuple(state[name].shape)}")
    try:
        header = json.loads(bytes(state[name].tolist()))
        version = header["version"]
        if version in VERSIONS:
            format, (*experts, n, k) = FORMATS[header["format"]], map(int, header["shape"])
            has_global_scale = version > 1 or format.has_global_scale
            return Header(format.name, (*experts, n, k), has_global_scale, version > 1, header.get("shard"))
    except (ValueError, KeyError, TypeError, OverflowError, NotImplementedError) as error:
        raise ValueError(f"{name}: expected JSON with a version, a format and a shape ({error!r})") from error
    raise ValueError(f"{name}: expected version 1 or 2, got {version}, which needs a newer gemm-amax")


def global_scale_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """One value, one for each expert if there are any, and one for each row."""
    return [(), *([(*shape[:-2], 1, 1)] if shape[:-2] else []), (*shape[:-1], 1)]


def checked_parts(
    state: Mapping[str, torch.Tensor], stem: str, header: Header
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Elements, scales and global scale, with the dtypes and shapes that `header` gives, and sound."""
    format, shape, has_global_scale, may_scale_rows, _ = header
    *rows, k = shape

    def part(suffix: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> torch.Tensor:
        tensor = state.get(stem + suffix)
        expected = f"{dtype} of shape {' or '.join(map(str, shapes))} for {format}"
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{stem}{suffix}: expected {expected}, got no such tensor")
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        checks.require(tensor.dtype == dtype and tensor.shape in shapes, stem + suffix, expected, got)
        return tensor

    items, blocks = line_lengths(format, k)
    elements, scales = part(ELEMENTS, torch.uint8, (*rows, items)), part(SCALES, torch.uint8, (*rows, blocks))
    whole = None
    if has_global_scale:
        whole = part(GLOBAL_SCALE, torch.float32, *(global_scale_shapes(shape) if may_scale_rows else [()]))
    elif stem + GLOBAL_SCALE in state:
        raise ValueError(f"{stem}{GLOBAL_SCALE}: expected none for {format} in version 1, got one")
    if not scales.is_meta:
        check_block_scales(stem + SCALES, scales, format)
        if whole is not None:
            check_scales(stem + GLOBAL_SCALE, whole)
    return elements, scales, whole


def read(
    state: Mapping[str, torch.Tensor], stem: str, shape: tuple[int, ...] | None = None
) -> BlockScaledTensor:
    """The result may share memory with `state`. `shape` is that of one rank's share, if it has only that."""
    header = read_header(state, stem)
    header = header._replace(shape=shape or header.shape)
    elements, scales, whole = checked_parts(state, stem, header)
    weight = BlockScaledTensor.from_plain(elements, scales.to(elements.device), header.format, whole)
    return dataclasses.replace(weight, _k=header.shape[-1])  # the bytes of packed fp4 cannot tell an odd K
