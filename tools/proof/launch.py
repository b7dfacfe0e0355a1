"""Compile a kernel and run its real host launcher, to see what it would hand to the GPU."""

import ctypes
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import tvm_ffi

from api_base import compiler
from tools.proof.case import Case

ARCH = "sm_100a"
_CLUSTER_DIMENSION = 4  # cudaLaunchAttributeClusterDimension
_STREAM = 0  # the default one
_Dim3 = ctypes.c_uint32 * 3


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int32), ("padding", ctypes.c_int32), ("value", ctypes.c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", _Dim3),
        ("block", _Dim3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LaunchConfig), ctypes.POINTER(ctypes.c_void_p))


class TensorMap(ctypes.Structure):
    """The arguments of `cuTensorMapEncodeTiled`, as recorder.c leaves them in a map's bytes."""

    _fields_ = (
        ("address", ctypes.c_uint64),
        ("extents", ctypes.c_uint64 * 3),
        ("strides", ctypes.c_uint64 * 2),
        ("box", _Dim3),
        ("steps", _Dim3),
        *((name, ctypes.c_uint32) for name in ("type", "interleave", "swizzle", "fill")),
    )


class Parameter(NamedTuple):
    type: str  # as PTX spells it
    content: bytes


class Launch(NamedTuple):
    ptx: str
    grid: list[int]
    block: list[int]
    cluster: list[int]
    shared_bytes: int
    parameters: list[Parameter]  # the compiler drops those that the kernel never reads


def _read_parameters(ptx: str, values: Any) -> list[Parameter]:
    declared = re.findall(r"\.param (?:\.align \d+ )?\.([a-z])(\d+) [^\[\n]*(?:\[(\d+)\])?", ptx)
    return [
        Parameter(kind + bits, ctypes.string_at(values[index], int(bits) // 8 * int(count or 1)))
        for index, (kind, bits, count) in enumerate(declared)
    ]


def _link_to_recorder(host_object: Path) -> Path:
    library, recorder = host_object.with_suffix(".so"), Path(__file__).with_name("recorder.c")
    options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", str(library)]
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *options, recorder, host_object], check=True)
    return library


def record(case: Case, folder: Path) -> Launch:
    traced = compiler.trace(case.config, ARCH, folder)
    ptx, library = traced.ptx.read_text().rstrip("\0"), str(_link_to_recorder(traced.host_object))
    launches = []

    @_OnLaunch
    def on_launch(configs: Any, values: Any) -> None:
        config = configs[0]
        attributes = {each.id: each.value for each in config.attributes[: config.attribute_count]}
        shape = config.grid[:], config.block[:], attributes[_CLUSTER_DIMENSION][:3]
        launches.append(Launch(ptx, *shape, config.shared_bytes, _read_parameters(ptx, values)))

    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    tvm_ffi.load_module(library)["with_pointers"](*case.launch_arguments(), _STREAM)
    (launch,) = launches
    return launch
