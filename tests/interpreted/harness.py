"""A GPU "device" for CPU tensors: the real kernels and launchers, with the interpreter underneath."""

import contextlib
import tempfile
from functools import cache
from pathlib import Path

import torch

from api_base import cache as kernel_cache
from api_base import device, torch_compat
from api_base.device import Device
from api_base.launches import Launches
from gemm_amax._core import plan as plans
from tools.ptx_interpreter import GlobalMemory, Relaxed
from tools.ptx_interpreter.runtime import Runtime, with_stand_in

# The kernel reuses the scales' columns for every stage, as NVIDIA's do. It keeps every other rule.
OUR_RELAXED_RULES = Relaxed.COPY_AFTER_MMA
SHARED_BYTES = {"sm_90": 227 * 1024, "sm_10": 227 * 1024, "sm_12": 99 * 1024}  # the most for a CTA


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


class StandIn:
    """Stands in for the GPU and the kernel cache. A test may set any attribute before it launches."""

    def __init__(self, seed, arch="sm_100a"):
        self.arch = arch
        self.sm_count = 4
        self.seed = seed  # of the schedule; every launch gets the next
        self.relaxed = Relaxed.LOADS_BEFORE_ARRIVAL if arch == "sm_90a" else OUR_RELAXED_RULES
        self.edit = lambda ptx: ptx
        self.traces, self.configs, self.through_dlpack = [], [], []  # of each launch
        self._tensors = self._overlap = None  # of the last plan

    def install(self, monkeypatch):
        run = Launches.run
        monkeypatch.setattr(
            device, "inspect", lambda where: Device(self.arch, "PTX interpreter", self.sm_count)
        )
        monkeypatch.setattr(kernel_cache, "load", _LazyKernel)
        monkeypatch.setattr(plans, "PLANNED_AHEAD", 0)  # which would compile every tile
        monkeypatch.setattr(torch_compat, "current_device", lambda: None)
        monkeypatch.setattr(torch_compat, "current_stream", lambda index: 0)
        monkeypatch.setattr(torch_compat, "allocate", lambda size, stream: self._workspace.data_ptr())
        monkeypatch.setattr(torch_compat, "free", lambda address: None)
        monkeypatch.setattr(Launches, "run", lambda *given: self._interpret(run, *given))

    def _interpret(self, run, plan, tensors, number=1.0, buffers=None):
        self._workspace = torch.full((plan.workspace_bytes,), 0xFF, dtype=torch.uint8)  # NaN in every type
        memory, configs, traces = (
            memory_of([*tensors, self._workspace]),
            [each[0] for each in plan.launches],
            [],
        )
        if tensors is self._tensors:  # a chain's plans share theirs, and torch runs nothing between them
            memory.overlap = self._overlap
        self._tensors, self._overlap = tensors, memory.overlap
        with contextlib.ExitStack() as stack:
            for built in (library(config, self.arch) for config in dict.fromkeys(configs)):
                self.seed += 1
                options = (self.edit(built.ptx), memory, self.seed, self.relaxed)
                traces.append(stack.enter_context(built.runtime.interpreting(*options)))
            run(plan, tensors, number, buffers)
        self.traces += [trace for each in traces for trace in each]
        assert max(trace.launch.shared_bytes for trace in self.traces) <= SHARED_BYTES[self.arch[:5]]
        self.configs += configs
        self.through_dlpack.append(any(isinstance(each, torch.Tensor) for each in buffers or ()))


class _LazyKernel:
    """A route loads every tile that it may ever need. Only those that a plan takes are compiled."""

    def __init__(self, config, arch):
        self.key = config, arch

    def __getattr__(self, name):
        return getattr(library(*self.key).kernel, name)
