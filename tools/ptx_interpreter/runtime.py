"""The interpreter in place of the CUDA runtime, under a kernel's real host code."""

import contextlib
import ctypes
import os
import shlex
import subprocess
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from tools.ptx_interpreter.faults import Kind, Relaxed, require, require_aligned
from tools.ptx_interpreter.launch import Launch, Trace, run
from tools.ptx_interpreter.memory import GlobalMemory
from tools.ptx_interpreter.parser import parse
from tools.ptx_interpreter.tensor_map import MAP_ALIGNMENT, MAP_BYTES, TensorMap

# cudaLaunchAttributeID
_IGNORED, _COOPERATIVE, _CLUSTER, _STARTS_EARLY = 0, 2, 4, 6


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_size_t),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class _Kernel(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("shared_limit", c_int), ("large_clusters", c_int), ("carveout", c_int))


LAUNCH = ctypes.CFUNCTYPE(c_int, POINTER(_Config), POINTER(_Kernel), POINTER(c_void_p))
ENCODE_TILED = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_uint, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4
)


def compile_stand_in(output: Path, *options: str | Path) -> Path:
    """runtime.c, with these options and other inputs of the C compiler."""
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_suffix(".c")
    subprocess.run([*compiler, "-fPIC", *options, source, "-o", output], check=True)
    return output


def with_stand_in(host_object: Path) -> Path:
    """An object file that also holds runtime.c. Link it with -Bsymbolic, for a `Runtime` to serve."""
    return compile_stand_in(host_object.with_name(f"interpreted_{host_object.name}"), "-r", host_object)


def _encode_tiled(out: int, data_type: int, rank: int, address: int, *rest: Any) -> None:
    sizes, strides, box, traversal, interleave, swizzle, promotion, fill = rest
    require(1 <= rank <= 5, f"a tensor map of rank {rank}")
    require(0 <= promotion <= 3, f"a tensor map with L2 promotion {promotion}")
    plain = set(traversal[:rank]) == {1} and not interleave and not fill
    require(plain, "a tensor map with traversal strides, interleaving or NaN fill", Kind.UNKNOWN)
    require_aligned(out, MAP_ALIGNMENT, "the tensor map's own address")
    shape = tuple(sizes[:rank]), tuple(strides[: rank - 1]), tuple(box[:rank])
    ctypes.memmove(out, TensorMap(address, data_type, *shape, swizzle).encode(), MAP_BYTES)


class Runtime:
    """Serves one library, which must be loaded already, and must not be called after this is gone."""

    def __init__(self, library: Path) -> None:
        self._error: BaseException | None = None
        self._traces: list[Trace] = []
        self._callbacks = {
            "interpreter_launch": LAUNCH(self._guarded(self._launch)),
            "interpreter_encode_tiled": ENCODE_TILED(self._guarded(_encode_tiled)),
        }
        loaded = ctypes.CDLL(str(library), os.RTLD_NOLOAD)
        self.has_context = c_int.in_dll(loaded, "interpreter_has_context")
        self.refuses_maps = c_int.in_dll(loaded, "interpreter_refuses_maps")
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(loaded, name).value = ctypes.cast(callback, c_void_p).value

    @contextlib.contextmanager
    def interpreting(
        self, ptx: str, memory: GlobalMemory, seed: int = 0, relaxed: Relaxed = Relaxed.NOTHING
    ) -> Iterator[list[Trace]]:
        """Launches inside this block run `ptx`. The first fault is raised when the block ends."""
        self._kernels, self._settings = parse(ptx), (memory, seed, relaxed)
        self._error, self._traces = None, []
        yield self._traces
        error, self._error = self._error, None
        if error:
            raise error

    def _guarded(self, function: Callable[..., None]) -> Callable[..., int]:
        """An exception cannot pass through C."""

        def callback(*arguments: Any) -> int:
            try:
                if self._error is None:
                    function(*arguments)
            except BaseException as error:
                self._error = error
            return 0

        return callback

    def _launch(self, config_pointer: Any, kernel_pointer: Any, arguments: Any) -> None:
        config, handle = config_pointer.contents, kernel_pointer.contents
        kernel = self._kernels[handle.name.decode()]
        parameters = b""
        for i, (offset, size) in enumerate(kernel.parameters.values()):
            parameters = parameters.ljust(offset, b"\0") + ctypes.string_at(arguments[i], size)
        attributes = {a.id: tuple(a.value[:3]) for a in config.attributes[: config.attribute_count]}
        for name, value in attributes.items():
            known = name in (_IGNORED, _CLUSTER, _STARTS_EARLY) or (name == _COOPERATIVE and not value[0])
            require(known, f"the launch attribute {name}", Kind.UNKNOWN)
        launch = Launch(
            grid=tuple(config.grid),
            block=tuple(config.block),
            parameters=parameters,
            cluster=attributes.get(_CLUSTER, (1, 1, 1)),
            shared_bytes=config.shared_bytes,
            shared_limit=handle.shared_limit,
            large_clusters=bool(handle.large_clusters),
            starts_early=bool(attributes.get(_STARTS_EARLY, (0,))[0]),
        )
        self._traces.append(run(kernel, launch, *self._settings))
