"""The kernels' own launchers, from the cache, over a CUDA runtime that writes down what it is asked."""

import ctypes
import os
import struct
import tempfile
from collections.abc import Callable, Mapping
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from tools.fingerprint.cubin import Cubin
from tools.fingerprint.memory import Memory
from tools.ptx_interpreter import runtime
from tools.ptx_interpreter.tensor_map import MAP_BYTES

_MEMSET = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int, c_size_t)
_CLUSTER = 4  # the only launch attribute of ours whose value has more than one word
_ENCODED = b"encoded!"  # starts a map that the driver would have filled. Its number follows.


def _load_over_stand_in(libraries: list[Path]) -> ctypes.CDLL:
    """As dependencies of the stand-in, they find its functions before those of a real runtime."""
    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    # ctypes' own loader would insist on the many functions that a launcher names and never calls.
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = c_void_p
    with tempfile.TemporaryDirectory() as folder:
        path = runtime.compile_stand_in(
            Path(folder, "runtime.so"), "-shared", "-Wl,--no-as-needed", *libraries
        )
        if not (handle := dlopen(bytes(path), os.RTLD_LAZY | os.RTLD_DEEPBIND)):
            raise OSError("could not load the kernels over the stand-in for CUDA's runtime")
    return ctypes.CDLL(None, handle=handle)


class Recorder:
    """`steps` grows by all that would be queued on the stream. The libraries must not be loaded yet."""

    def __init__(self, libraries: Mapping[str, Path], memory: Memory) -> None:
        self.steps: list[dict[str, Any]] = []
        self._memory = memory
        self._maps: list[dict[str, Any]] = []
        cubins = {label: Cubin(path.read_bytes()) for label, path in libraries.items()}
        self._kernels = {
            cubin.symbol.encode(): (label, cubin.facts()["code"], cubin.parameter_sizes())
            for label, cubin in cubins.items()
        }
        self._callbacks = {
            "interpreter_launch": runtime.LAUNCH(self._reporting(self._launch)),
            "interpreter_encode_tiled": runtime.ENCODE_TILED(self._reporting(self._encode_tiled)),
            "interpreter_memset": _MEMSET(self._reporting(self._memset)),
        }
        loaded = _load_over_stand_in(list(libraries.values()))
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(loaded, name).value = ctypes.cast(callback, c_void_p).value

    def _reporting(self, function: Callable[..., None]) -> Callable[..., int]:
        """An exception cannot pass through C."""

        def callback(*arguments: Any) -> int:
            try:
                function(*arguments)
            except Exception as error:
                self.steps.append({"error": repr(error)})
            return 0

        return callback

    def note_operator(self, name: str, values: list[Any]) -> None:
        shown = [self._memory.describe(each) if torch.is_tensor(each) else str(each) for each in values]
        self.steps.append({"torch": name, "arguments": shown})

    def _memset(self, address: int, value: int, size: int) -> None:
        self.steps.append({"memset": self._memory.relative(address), "value": value, "bytes": size})

    def _encode_tiled(self, out: int, data_type: int, rank: int, address: int, *rest: Any) -> None:
        sizes, strides, box, traversal, *options = rest
        ctypes.memmove(out, _ENCODED + len(self._maps).to_bytes(8, "little"), 16)
        shape = {"sizes": sizes[:rank], "strides": strides[: rank - 1], "box": box[:rank]}
        others = dict(zip(("interleave", "swizzle", "promotion", "fill"), options, strict=True))
        self._maps.append(
            {"address": address, "type": data_type, **shape, "traversal": traversal[:rank], **others}
        )

    def _parameter(self, raw: bytes) -> Any:
        if len(raw) == MAP_BYTES and raw.startswith(_ENCODED):
            fields = self._maps[int.from_bytes(raw[8:16], "little")]
            return fields | {"address": self._memory.relative(fields["address"])}
        if len(raw) <= 8:
            return self._memory.relative(int.from_bytes(raw, "little"))
        return [self._memory.relative(word) for (word,) in struct.iter_unpack("<Q", raw)]

    def _launch(self, config_pointer: Any, kernel_pointer: Any, arguments: Any) -> None:
        config, kernel = config_pointer.contents, kernel_pointer.contents
        label, code, sizes = self._kernels[kernel.name]
        attributes = config.attributes[: config.attribute_count]
        step = {
            "label": label,
            "code": code,
            "grid": config.grid[:],
            "block": config.block[:],
            "shared_bytes": config.shared_bytes,
            "attributes": {a.id: a.value[: 3 if a.id == _CLUSTER else 1] for a in attributes if a.id},
            "kernel_attributes": [kernel.shared_limit, kernel.large_clusters, kernel.carveout],
            "parameters": [self._parameter(ctypes.string_at(arguments[i], n)) for i, n in enumerate(sizes)],
        }
        self.steps.append(step)
