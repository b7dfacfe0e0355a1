"""A weight as a state_dict keeps it. Files hold this, so whatever was once written must stay readable.

Version 1 has one global scale for NVFP4, and none for the other formats. Version 2 has a global scale in any
format, of one value or one for each row. It is written only where version 1 does not suffice.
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
HEADER = "weight_format"
ELEMENTS = "weight_elements"
SCALES = "weight_block_scales"
GLOBAL_SCALE = "weight_tensor_scale"
ALL_KEYS = (HEADER, ELEMENTS, SCALES, GLOBAL_SCALE)


class Header(NamedTuple):
    format: str
    shape: tuple[int, int]
    has_global_scale: bool
    may_scale_rows: bool


def names(state: Mapping[str, torch.Tensor], prefix: str, has_global_scale: bool) -> list[str]:
    """Of the tensors that a weight needs. `has_global_scale` counts only if `state` has no header to say."""
    if prefix + HEADER in state:
        has_global_scale = read_header(state, prefix).has_global_scale
    return [prefix + key for key in ALL_KEYS if has_global_scale or key != GLOBAL_SCALE]


def write(weight: BlockScaledTensor) -> dict[str, torch.Tensor]:
    """The header is a tensor too, since safetensors keeps nothing else of a state_dict."""
    version = 1 if saved.fits_version_1(weight.format, weight.global_scale) else 2
    header = json.dumps({"version": version, "format": weight.format, "shape": list(weight.shape)})
    parts = {
        HEADER: torch.tensor(list(header.encode()), dtype=torch.uint8, device="cpu"),
        ELEMENTS: weight.data.view(torch.uint8),
        # Without the clone this may be a part of a padded buffer, which savers write whole or refuse.
        SCALES: weight.scales.view(torch.uint8).clone(),
    }
    return parts if weight.global_scale is None else parts | {GLOBAL_SCALE: weight.global_scale.clone()}


def read_header(state: Mapping[str, torch.Tensor], prefix: str) -> Header:
    name = prefix + HEADER
    checks.require(name in state, name, "a tensor", "none of that name")
    check_tensor(name, state[name], (torch.uint8,))
    try:
        header = json.loads(bytes(state[name].tolist()))
        version = header["version"]
        if version in VERSIONS:
            format, (n, k) = FORMATS[header["format"]], header["shape"]
            return Header(format.name, (int(n), int(k)), version > 1 or format.has_global_scale, version > 1)
    except (ValueError, KeyError, TypeError, OverflowError, NotImplementedError) as error:
        raise ValueError(f"{name}: expected JSON with a version, a format and a shape ({error!r})") from error
    raise ValueError(f"{name}: expected version 1 or 2, got {version}, which needs a newer gemm-amax")


def read(state: Mapping[str, torch.Tensor], prefix: str) -> BlockScaledTensor:
    """The result may share memory with `state`."""
    format, (n, k), has_global_scale, may_scale_rows = read_header(state, prefix)
    described = FORMATS[format]

    def part(key: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> torch.Tensor:
        tensor = state.get(prefix + key)
        expected = f"{dtype} of shape {' or '.join(map(str, shapes))} for {format}"
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{prefix}{key}: expected {expected}, got no such tensor")
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        checks.require(tensor.dtype == dtype and tensor.shape in shapes, prefix + key, expected, got)
        return tensor

    elements = part(ELEMENTS, torch.uint8, (n, ceil_div(k, formats.per_item(described.element))))
    scales = part(SCALES, torch.uint8, (n, ceil_div(k, described.blocking.size)))
    whole = None
    if has_global_scale:
        whole = part(GLOBAL_SCALE, torch.float32, *([(), (n, 1)] if may_scale_rows else [()]))
    elif prefix + GLOBAL_SCALE in state:
        raise ValueError(f"{prefix}{GLOBAL_SCALE}: expected none for {format} in version 1, got one")
    weight = BlockScaledTensor.from_plain(elements, scales.to(elements.device), format, whole)
    return dataclasses.replace(weight, _k=k)  # the bytes of packed fp4 cannot tell an odd K
