"""Facts about the device that tensors are on."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

import torch

CPU = "cpu"


@dataclass(frozen=True)
class Device:
    """`arch` is a compiler target such as "sm_90a", or the device's type if it is no NVIDIA GPU."""

    arch: str
    name: str
    sm_count: int = 0
    index: int | None = None  # among CUDA's devices

    def __str__(self) -> str:
        return self.name if self.name == self.arch else f"{self.name} ({self.arch.removesuffix('a')})"


@functools.cache
def inspect(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, device.type)
    gpu = torch.cuda.get_device_properties(device)
    arch = "rocm" if torch.version.hip else f"sm_{gpu.major}{gpu.minor}a"
    return Device(arch, gpu.name, gpu.multi_processor_count, device.index)


def require_arch(device: Device, supported: Collection[str], who: str, advice: str) -> None:
    if device.arch not in supported:
        names = " or ".join(arch.removesuffix("a") for arch in supported)
        raise RuntimeError(f"{who} runs on {names}, but the tensors are on {device}. {advice}")
