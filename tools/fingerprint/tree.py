"""Every private name of the library that this tool uses. When one moves, only this file follows it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from unittest import mock

import torch

from api_base import cache, device, torch_compat
from api_base.kernel import Kernel, KernelConfig
from gemm_amax._build import all_kernels


def configs(arch: str) -> dict[str, KernelConfig]:
    """By label."""
    return {config.name: config for config in all_kernels(arch)}


def find(config: KernelConfig, arch: str) -> Path | None:
    return cache.find(config, arch, cache.folder())


def build(config: KernelConfig, arch: str) -> Path:
    return cache.ensure(config, arch, cache.folder())


def compile_afresh(config: KernelConfig, arch: str, folder: Path) -> tuple[str, bytes]:
    """The PTX, which the cache does not keep, and the cubin."""
    from api_base import compiler

    traced = compiler.trace(config, arch, folder)
    return traced.ptx.read_text().rstrip("\0"), traced.cubin.read_bytes()


def pretend(
    arch: str,
    sm_count: int,
    memory_rate: float,
    libraries: Mapping[str, Path],
    allocate: Callable[[int], int],
    launch_another: Callable[[str], None],
) -> None:
    """From now on, this process takes the CPU for such a GPU.

    A kernel whose label is not among the `libraries` is never built. `launch_another` hears of its launches.
    """
    gpu = device.Device(arch, arch, sm_count, memory_rate=memory_rate)
    opened = {label: cache.open_library(path) for label, path in libraries.items()}
    any_kernel = next(iter(opened.values()))

    def load(config: KernelConfig, arch: str) -> Kernel:
        return opened.get(config.name) or any_kernel._replace(launch=lambda *_: launch_another(config.name))

    for module, name, stand_in in (
        (device, "inspect", lambda where: gpu),
        (torch.Tensor, "is_cpu", False),  # or the values of small arguments would be checked
        (cache, "load", load),
        (torch_compat, "current_device", lambda: None),
        (torch_compat, "current_stream", lambda index: 0),
        (torch_compat, "allocate", lambda size, stream: allocate(size)),
        (torch_compat, "free", lambda address: None),
        (torch_compat, "count_dispatch_modes", lambda: 0),  # or ours would send every call through an op
    ):
        mock.patch.object(module, name, stand_in).start()
