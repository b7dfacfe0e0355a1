"""Facts about the device that tensors are on."""

import ctypes
import functools
import sys
from collections.abc import Collection
from typing import NamedTuple

import torch

CPU = "cpu"


class Device(NamedTuple):
    """`arch` is a compiler target such as "sm_90a", or the device's type if it is no NVIDIA GPU."""

    arch: str
    name: str
    sm_count: int = 0
    ordinal: int | None = None  # among CUDA's devices
    can_load_kernels: bool = True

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
    return Device(arch, gpu.name, gpu.multi_processor_count, device.index, can_load)


def require_arch(device: Device, supported: Collection[str], who: str, advice: str) -> None:
    if device.arch not in supported:
        names = " or ".join(arch.removesuffix("a") for arch in supported)
        raise RuntimeError(f"{who} runs on {names}, but the tensors are on {device}. {advice}")
    if not device.can_load_kernels:
        raise RuntimeError(
            f"{who} needs Linux and a torch built for CUDA 12.8 or later, to run on {device}. "
            f"This is {sys.platform}, and torch {torch.__version__} for CUDA {torch.version.cuda}."
        )
