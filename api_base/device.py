"""Facts about the device that tensors are on."""

import ctypes
import functools
import sys
from collections.abc import Collection
from typing import NamedTuple

import torch

CPU = "cpu"
_MEMORY_KHZ, _MEMORY_BUS_BITS = 36, 37  # of CUDA's `CUdevice_attribute`


class Device(NamedTuple):
    """`arch` is a compiler target such as "sm_90a", or the device's type if it is no NVIDIA GPU."""

    arch: str
    name: str
    sm_count: int = 0
    ordinal: int | None = None  # among CUDA's devices
    can_load_kernels: bool = True
    memory_rate: float = 0.0  # at its peak, in bytes a µs, if known

    def __str__(self) -> str:
        return self.name if self.name == self.arch else f"{self.name} ({self.arch.removesuffix('a')})"


@functools.cache
def inspect(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, device.type)
    gpu = torch.cuda.get_device_properties(device)
    arch = "rocm" if torch.version.hip else f"sm_{gpu.major}{gpu.minor}a"
    # Kernel libraries use torch's CUDA runtime. Calling a function that it lacks would end the process.
    can_load = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "cudaLibraryLoadData")
    rate = _memory_rate(device.index) if can_load else 0.0
    return Device(arch, gpu.name, gpu.multi_processor_count, device.index, can_load, rate)


def _memory_rate(ordinal: int | None) -> float:
    """From the driver, since not every torch has it. A call that fails leaves its zero."""
    driver, handle, khz, bits = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), ordinal)
    driver.cuDeviceGetAttribute(ctypes.byref(khz), _MEMORY_KHZ, handle)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), _MEMORY_BUS_BITS, handle)
    return 2 * khz.value / 1000 * bits.value / 8  # two transfers a cycle


def require_arch(device: Device, supported: Collection[str], who: str, advice: str) -> None:
    if device.arch not in supported:
        names = " or ".join(arch.removesuffix("a") for arch in supported)
        raise RuntimeError(f"{who} runs on {names}, but the tensors are on {device}. {advice}")
    if not device.can_load_kernels:
        raise RuntimeError(
            f"{who} needs Linux and a torch built for CUDA 12.8 or later, to run on {device}. "
            f"This is {sys.platform}, and torch {torch.__version__} for CUDA {torch.version.cuda}."
        )
