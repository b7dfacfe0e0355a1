"""The layout of a tensor map is not documented, so the interpreter's is compared with the driver's."""

import ctypes
from dataclasses import replace

import pytest
import torch

from tools.ptx_interpreter import Fault, Kind
from tools.ptx_interpreter.tensor_map import MAP_BYTES, TYPES, TensorMap, decode

UINT8, UINT64 = 0, 4
FOUR_BITS = (13, 14)  # Hopper has no such maps; the calibration covers them
PLAIN = TensorMap(0, UINT8, (512, 300, 3), (528, 160000), (128, 64, 1), swizzle=3)
MAPS = {
    "128-byte swizzle": PLAIN,
    "64-byte swizzle": replace(PLAIN, box=(64, 32, 1), swizzle=2),
    "32-byte swizzle": replace(PLAIN, box=(32, 256, 2), swizzle=1),
    "scales": TensorMap(0, UINT64, (192, 3, 2), (1536, 4608), (256, 1, 1), 0),
    "small": TensorMap(0, UINT8, (16, 1, 1), (16, 16), (128, 128, 1), 3),
    "broadcast": replace(PLAIN, strides=(528, 0)),
    "interleaved batches": replace(PLAIN, strides=(1536, 512)),
    "huge": replace(PLAIN, sizes=(2**32, 2**31 + 5, 7), strides=(2**36 + 48, 2**40 - 16)),
    "rank 1": TensorMap(0, UINT8, (1000,), (), (48,), 0),
    "rank 5": TensorMap(0, UINT8, (32, 3, 5, 7, 9), (32, 96, 480, 2**39), (16, 2, 3, 4, 5), 0),
    **{
        f"type {code}": TensorMap(0, code, (64, 9), (1024,), (16, 4), 0)
        for code in TYPES
        if code not in FOUR_BITS
    },
}
ILLEGAL = {
    "address": {"address": 8},
    "stride": {"strides": (520, 160000)},
    "long stride": {"strides": (528, 2**40)},
    "empty": {"sizes": (512, 0, 3)},
    "long box": {"box": (128, 257, 1)},
    "empty box": {"box": (128, 0, 1)},
    "box line": {"box": (24, 64, 1), "swizzle": 0},
    "beyond the swizzle": {"swizzle": 2},
}


@pytest.mark.interpreted
@pytest.mark.parametrize("name", MAPS)
def test_round_trip(name):
    given = replace(MAPS[name], address=0x7F12_3456_7890)
    assert decode(given.encode()) == given


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ILLEGAL)
def test_illegal_maps_are_refused(name):
    with pytest.raises(Fault) as caught:
        replace(PLAIN, **ILLEGAL[name])
    assert caught.value.kind in (Kind.ILLEGAL, Kind.MISALIGNED)


def encode_with_driver(address, data_type, sizes, strides, box, swizzle):
    """The status and the bytes. The buffer is ours, so that no binding stands between it and the driver."""
    raw = ctypes.create_string_buffer(MAP_BYTES + 64)
    start = ctypes.addressof(raw) + -ctypes.addressof(raw) % 64
    wide, narrow = ctypes.c_uint64 * 5, ctypes.c_uint32 * 5
    interleave, l2_promotion_128, fill = 0, 2, 0
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        *(ctypes.c_void_p(start), data_type, len(sizes), ctypes.c_void_p(address)),
        *(wide(*sizes), wide(*strides), narrow(*box), narrow(1, 1, 1, 1, 1)),
        *(interleave, swizzle, l2_promotion_128, fill),
    )
    return status, ctypes.string_at(start, MAP_BYTES)


def words(raw):
    return " ".join(f"{word:08x}" for word in memoryview(raw).cast("I"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MAPS)
def test_the_drivers_maps_decode_to_what_it_was_given(name):
    buffer = torch.zeros(64, dtype=torch.uint8, device="cuda")
    given = replace(MAPS[name], address=buffer.data_ptr() + 16)
    status, raw = encode_with_driver(**vars(given))
    print(f"driver      {words(raw)}\ninterpreter {words(given.encode())}")
    assert status == 0
    assert decode(raw) == given


@pytest.mark.gpu
@pytest.mark.parametrize("name", ILLEGAL)
def test_the_driver_refuses_the_same_maps(name):
    buffer = torch.zeros(64, dtype=torch.uint8, device="cuda")
    fields = vars(PLAIN) | ILLEGAL[name]
    status, raw = encode_with_driver(**fields | {"address": buffer.data_ptr() + fields["address"]})
    assert status == 1, words(raw)  # CUDA_ERROR_INVALID_VALUE
