"""A recorded launch, as sentryward's input.json."""

import struct
from typing import Any

from tools.proof.case import ADDRESSES
from tools.proof.launch import Launch, TensorMap

_TENSOR_MAP_BYTES = 128
_BUFFERS: dict[int, str] = {address: name for name, address in ADDRESSES.items()}
# The driver's enumerations.
_TYPES = {0: "u8", 4: "u64"}
_INTERLEAVES = ("none", "16B", "32B")
_SWIZZLES = ("none", "32B", "64B", "128B")
_FILLS = ("zero", "nan")


def _describe(tensor_map: TensorMap) -> dict[str, Any]:
    return {
        "object": _BUFFERS[tensor_map.address],
        "base_byte_offset": 0,
        "element_type": _TYPES[tensor_map.type],
        "global_shape": tensor_map.extents[:],
        "global_strides_bytes": tensor_map.strides[:],
        "box_shape": tensor_map.box[:],
        "element_strides": tensor_map.steps[:],
        "swizzle": _SWIZZLES[tensor_map.swizzle],
        "interleave": _INTERLEAVES[tensor_map.interleave],
        "oob_fill": _FILLS[tensor_map.fill],
    }


def kernel_input(launch: Launch, table: list[list[int]]) -> dict[str, Any]:
    maps, pointers, numbers, arrays = [], [], [], []
    for index, (kind, content) in enumerate(launch.parameters):
        place, value = {"parameter": index}, int.from_bytes(content, "little")
        if len(content) == _TENSOR_MAP_BYTES:
            maps.append(place | _describe(TensorMap.from_buffer_copy(content)))
        elif value == ADDRESSES["table"]:
            arrays.append(place | {"shapes": table})
        elif value in _BUFFERS:
            pointers.append(place | {"type": "pointer", "space": "global", "object": _BUFFERS[value]})
        elif kind == "f32":
            numbers.append(place | {"type": kind, "value": struct.unpack("f", content)[0]})
        else:
            numbers.append(place | {"type": kind, "value": value})
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": launch.grid,
            "block_dim": launch.block,
            "cluster_dim": launch.cluster,
            "dynamic_shared_bytes": launch.shared_bytes,
        },
        "declarations": pointers,
        "arguments": numbers,
        "shape_arrays": arrays,
        "tma_descriptors": maps,
    }
