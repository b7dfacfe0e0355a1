"""A weight as a state_dict keeps it. Files hold this, so whatever was once written must stay readable."""

import dataclasses
import json
from collections.abc import Mapping

import torch

from api_base import checks
from gemm_amax._api.arguments import check_tensor
from gemm_amax._api.tensor import BlockScaledTensor
from gemm_amax._core import formats
from gemm_amax_kernels.common.formats import FORMATS, ceil_div

VERSION = 1
HEADER = "weight_format"
ELEMENTS = "weight_elements"
SCALES = "weight_block_scales"
GLOBAL_SCALE = "weight_tensor_scale"
ALL_KEYS = (HEADER, ELEMENTS, SCALES, GLOBAL_SCALE)


def keys(format: str) -> tuple[str, ...]:
    return ALL_KEYS if FORMATS[format].has_global_scale else (HEADER, ELEMENTS, SCALES)


def write(weight: BlockScaledTensor) -> dict[str, torch.Tensor]:
    """The header is a tensor too, since safetensors keeps nothing else of a state_dict."""
    header = json.dumps({"version": VERSION, "format": weight.format, "shape": list(weight.shape)})
    parts = {
        HEADER: torch.tensor(list(header.encode()), dtype=torch.uint8, device="cpu"),
        ELEMENTS: weight.data.view(torch.uint8),
        # Without the clone this may be a part of a padded buffer, which savers write whole or refuse.
        SCALES: weight.scales.view(torch.uint8).clone(),
    }
    return parts if weight.global_scale is None else parts | {GLOBAL_SCALE: weight.global_scale.clone()}


def read_header(state: Mapping[str, torch.Tensor], prefix: str) -> tuple[str, tuple[int, int]]:
    """The format and the shape."""
    name = prefix + HEADER
    checks.require(name in state, name, "a tensor", "none of that name")
    check_tensor(name, state[name], (torch.uint8,))
    try:
        header = json.loads(bytes(state[name].tolist()))
        version = header["version"]
        if version == VERSION:
            n, k = header["shape"]
            return FORMATS[header["format"]].name, (int(n), int(k))
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise ValueError(f"{name}: expected JSON with a version, a format and a shape ({error!r})") from error
    raise ValueError(f"{name}: expected version {VERSION}, got {version}, which needs a newer gemm-amax")


def read(state: Mapping[str, torch.Tensor], prefix: str) -> BlockScaledTensor:
    """The result may share memory with `state`."""
    format, (n, k) = read_header(state, prefix)
    described = FORMATS[format]

    def part(key: str, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        tensor, expected = state.get(prefix + key), f"{dtype} of shape {shape} for {format}"
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{prefix}{key}: expected {expected}, got no such tensor")
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        checks.require(tensor.dtype == dtype and tensor.shape == shape, prefix + key, expected, got)
        return tensor

    elements = part(ELEMENTS, torch.uint8, n, ceil_div(k, formats.per_item(described.element)))
    scales = part(SCALES, torch.uint8, n, ceil_div(k, described.blocking.size))
    whole = part(GLOBAL_SCALE, torch.float32) if described.has_global_scale else None
    weight = BlockScaledTensor.from_plain(elements, scales.to(elements.device), format, whole)
    return dataclasses.replace(weight, _k=k)  # the bytes of packed fp4 cannot tell an odd K
