"""A Blackwell "device" for CPU tensors: the real kernels and launchers, with the interpreter underneath."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from api_base import cache as kernel_cache
from api_base.device import Device
from api_base.kernel import Kernel
from tools.ptx_interpreter import GlobalMemory, Relaxed
from tools.ptx_interpreter.runtime import Runtime, with_stand_in

# The kernel reuses the scales' columns for every stage, as NVIDIA's do. It keeps every other rule.
OUR_RELAXED_RULES = Relaxed.COPY_AFTER_MMA


def memory_of(buffers):
    """A kernel may touch each tensor from its first element to its last, and nothing else."""
    memory = GlobalMemory()
    for tensor in buffers:
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            memory.allow(tensor.data_ptr(), (last + 1) * tensor.itemsize)
    return memory


class Library:
    """A compiled kernel, linked and loaded as the cache would, but against the stand-in runtime."""

    def __init__(self, host_object, ptx):
        from api_base import compiler

        path = compiler.link(with_stand_in(host_object))
        self.ptx, self.kernel = ptx.read_text(), kernel_cache.open_library(path)
        self.runtime = Runtime(path)


@cache
def library(config, arch):
    from api_base import compiler

    with tempfile.TemporaryDirectory() as folder:
        traced = compiler.trace(config, arch, Path(folder))
        return Library(traced.host_object, traced.ptx)


class Blackwell:
    """Stands in for `device.inspect` and `cache.load`. A test may set any attribute before it launches."""

    def __init__(self, seed):
        self.arch = "sm_100a"
        self.sm_count = 4
        self.seed = seed  # of the schedule; every launch gets the next
        self.relaxed = OUR_RELAXED_RULES
        self.edit = lambda ptx: ptx
        self.traces, self.configs, self.entries = [], [], []  # of each launch
        self.terms = ()

    def noting_terms(self, as_argument):
        """Bias, alpha and global scales reach a kernel as addresses. It may read them too."""

        def noted(terms):
            self.terms = terms or ()
            return as_argument(terms)

        return noted

    def inspect(self, device):
        return Device(self.arch, "PTX interpreter", self.sm_count, index=None)

    def load(self, config, arch):
        return _LazyKernel(self, config, arch)


class _LazyKernel:
    """An operator loads every tile that it may ever need. Only those that it binds are compiled."""

    def __init__(self, device, config, arch):
        self.device, self.config, self.arch = device, config, arch

    def layout_of(self, *tensors):
        return library(self.config, self.arch).kernel.layout_of(*tensors)

    def bind(self, dlpack, *settings):
        device, built = self.device, library(self.config, self.arch)

        def entry(name):
            def call(*arguments):
                device.entries.append(name)
                getattr(built.kernel, name)(*arguments)

            return call

        bound = Kernel(*map(entry, Kernel._fields)).bind(dlpack, *settings)

        def launch(buffers, stream):
            device.seed += 1
            options = (
                device.edit(built.ptx),
                memory_of([*buffers, *device.terms]),
                device.seed,
                device.relaxed,
            )
            with built.runtime.interpreting(*options) as traces:
                bound(buffers, stream)
            device.traces += traces
            device.configs.append(self.config)

        return launch
