"""A weight as a state_dict keeps it. Files hold this, so whatever was once written must stay readable.

Its four keys share a stem, such as `layer.weight`. Version 1 has one global scale for NVFP4, and none for the
other formats. Version 2 has a global scale in any format: one value, or one for each row or each expert. It
is written only where version 1 does not suffice.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import NamedTuple

import torch

from api_base import checks
from gemm_amax._api import saved
from gemm_amax._api.arguments import check_tensor
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._core import formats
from gemm_amax_kernels.common.formats import FORMATS, ceil_div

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
    shard: str | None  # which part of a larger weight this is


def names(state: Mapping[str, torch.Tensor], stem: str, has_global_scale: bool) -> list[str]:
    """Of the tensors that a weight needs. `has_global_scale` counts only if `state` has no header to say."""
    if stem + HEADER in state:
        has_global_scale = read_header(state, stem).has_global_scale
    return [stem + suffix for suffix in SUFFIXES if has_global_scale or suffix != GLOBAL_SCALE]


def write_part(
    weight: BlockScaledTensor, suffix: str, shard: str | None = None, device: str | None = None
) -> torch.Tensor | None:
    """A copy. The scales in memory have no plain view, so shared elements could be updated without them."""
    if suffix == HEADER:  # a tensor too, since safetensors keeps nothing else of a state_dict
        version = 1 if saved.fits_version_1(weight.format, weight.global_scale) else 2
        fields = {"version": version, "format": weight.format, "shape": list(weight.shape)}
        text = json.dumps(fields if shard is None else fields | {"shard": shard})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
    if suffix == GLOBAL_SCALE:
        part = weight.global_scale
    else:
        part = (weight.data if suffix == ELEMENTS else weight.scales).view(torch.uint8)
    return None if part is None else part.to(part.device if part.is_meta else device, copy=True)


def write(
    weight: BlockScaledTensor, stem: str, shard: str | None = None, device: str | None = None
) -> dict[str, torch.Tensor]:
    parts = {stem + suffix: write_part(weight, suffix, shard, device) for suffix in SUFFIXES}
    return {name: part for name, part in parts.items() if part is not None}


def describe_shard(rank: int, ranks: int) -> str:
    return f"rank {rank} of {ranks}"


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
    """Elements, scales and global scale, with the dtypes and shapes that `header` gives them."""
    format, shape, has_global_scale, may_scale_rows, _ = header
    described, (*rows, k) = FORMATS[format], shape

    def part(suffix: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> torch.Tensor:
        tensor = state.get(stem + suffix)
        expected = f"{dtype} of shape {' or '.join(map(str, shapes))} for {format}"
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{stem}{suffix}: expected {expected}, got no such tensor")
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        checks.require(tensor.dtype == dtype and tensor.shape in shapes, stem + suffix, expected, got)
        return tensor

    elements = part(ELEMENTS, torch.uint8, (*rows, ceil_div(k, formats.per_item(described.element))))
    scales = part(SCALES, torch.uint8, (*rows, ceil_div(k, described.blocking.size)))
    whole = None
    if has_global_scale:
        whole = part(GLOBAL_SCALE, torch.float32, *(global_scale_shapes(shape) if may_scale_rows else [()]))
    elif stem + GLOBAL_SCALE in state:
        raise ValueError(f"{stem}{GLOBAL_SCALE}: expected none for {format} in version 1, got one")
    return elements, scales, whole


def read(state: Mapping[str, torch.Tensor], stem: str) -> BlockScaledTensor:
    """The result may share memory with `state`."""
    header = read_header(state, stem)
    elements, scales, whole = checked_parts(state, stem, header)
    weight = BlockScaledTensor.from_plain(elements, scales.to(elements.device), header.format, whole)
    return dataclasses.replace(weight, _k=header.shape[-1])  # the bytes of packed fp4 cannot tell an odd K
