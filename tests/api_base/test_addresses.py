"""A real address, however low, takes the quick path. That of freed storage does not."""

import ctypes
import mmap
import sys
from unittest import mock

import pytest
import torch

from api_base import gate
from gemm_amax import quantize
from gemm_amax.nn import BlockScaledLinear
from tests.support.calls import compiled, python
from tests.support.cases import Case
from tests.support.quantized import assert_same_bits, normal

LOW, SIZE = 2**34, 2**22  # near where cudaMallocAsync starts


@pytest.fixture
def lowered():
    """Gives a copy of a tensor, with its strides, at a low address."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    size = ctypes.c_size_t(SIZE)
    start = libc.mmap(ctypes.c_void_p(LOW), size, access, flags, -1, ctypes.c_long(0))
    assert start < 2**40
    places = iter(range(start, start + SIZE, SIZE // 16))

    def lower(tensor):
        memory = torch.frombuffer(
            (ctypes.c_uint8 * (SIZE // 16)).from_address(next(places)), dtype=torch.uint8
        )
        return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    yield lower
    libc.munmap(ctypes.c_void_p(start), size)


def closer_looks(call, arguments):
    """How often the gate inspects tensors anew, once the call is known. Each argument is used once."""
    for each in arguments[:3]:
        call(each)
    with mock.patch.object(gate, "inspect", wraps=gate.inspect) as inspect:
        results = [call(each) for each in arguments[3:]]
    return inspect.call_count, results


def check_the_quick_path(device, place=torch.clone):
    layer = BlockScaledLinear(quantize(normal(32, 64).to(device), "nvfp4"))
    inputs = [normal(4, 64, seed=seed).to(device).bfloat16() for seed in range(6)]
    expected = tuple(map(layer, inputs[3:]))
    count, results = closer_looks(layer, list(map(place, inputs)))
    assert count == 0
    assert_same_bits(tuple(results), expected)

    problem = Case(16, 32, 64).build(device)
    op, outputs = compiled(problem), [place(problem.c) for _ in range(6)]
    count, _ = closer_looks(lambda c: op.execute(*problem.inputs, c, problem.amax), outputs)
    assert count == 0
    problem.check_result(outputs[-1], problem.amax.view(1, 1, 1))

    for offset in (0, 64):
        freed = inputs[0].new_empty(offset + 4 * 64)[offset:].view(4, 64)
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="no storage"):
            layer(freed)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps memory at the address that is asked for")
def test_low_addresses_take_the_quick_path(lowered):
    check_the_quick_path("cpu", lowered)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "backend"),
    [
        ("backend:native", "native"),
        ("expandable_segments:True", "native"),
        ("backend:cudaMallocAsync", "cudaMallocAsync"),
    ],
)
def test_each_of_torchs_allocators_takes_the_quick_path(setting, backend):
    script = f"import torch, {__name__} as this; this.check_the_quick_path('cuda')\n"
    script += "print(torch.cuda.get_allocator_backend())"
    assert python("-c", script, PYTORCH_CUDA_ALLOC_CONF=setting).split()[-1] == backend
