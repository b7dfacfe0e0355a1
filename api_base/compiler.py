"""From a kernel's config to a shared library. Only a cache miss imports this module, and with it the DSL.

A config names a module with two functions: `kernel`, and `launch(config, ...)`, whose annotations
give the types of its run-time arguments. A config's `argument_types` has those that depend on it.
"""

import importlib
import inspect
import os
import platform
import shlex
import subprocess
import threading
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUfunction_attribute, CUstream
from cutlass._mlir import ir
from cutlass._mlir.dialects import cuda, gpu, llvm
from cutlass.base_dsl.compiler import DumpDir
from cutlass.runtime import find_runtime_libraries
from tvm_ffi import libinfo

from api_base.kernel import KernelConfig

# Without this the host code is tuned to the building CPU, and may not run on the GPU's host.
_BASELINE_CPU = {"x86_64": "x86-64", "aarch64": "generic"}
_CARVEOUT = CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
_DSL_LOCK = threading.Lock()  # tracing goes through process-wide state


class Traced(NamedTuple):
    host_object: Path
    ptx: Path
    cubin: Path


def _placeholder(kind: Any) -> Any:
    """A stand-in of the right type for one run-time argument."""
    if kind is cute.Pointer:
        return cute.runtime.nullptr(cutlass.Uint8, cutlass.AddressSpace.gmem)
    if kind is CUstream:
        return cute.runtime.make_fake_stream()
    if hasattr(kind, "_fields"):
        return kind(*map(_placeholder, get_type_hints(kind).values()))
    if hasattr(kind, "__supertype__"):  # a NewType of int: an offset or a stride
        return cutlass.Int64(0)
    return {int: cutlass.Int32, float: cutlass.Float32}.get(kind, kind)(0)


def _keep_carveout(dsl: Any, module: ir.Module, name: str) -> None:
    """Has the launcher pass on `preferred_smem_carveout`, which DSL 4.8 notes and then drops."""
    (device_code,) = (each for each in module.body.operations if isinstance(each, gpu.GPUModuleOp))
    for op in device_code.regions[0].blocks[0].operations:
        if isinstance(op, cuda.KernelOp) and _CARVEOUT in (noted := dsl.kernel_info[op.sym_name.value]):
            percent = ir.IntegerAttr.get(cutlass.Int32.mlir_type, noted[_CARVEOUT])
            attributes = {each.name: each.attr for each in op.attributes["cu_attrs"]}
            attributes[str(cuda.CUFunctionAttribute.preferred_shared_memory_carveout)] = percent
            op.attributes["cu_attrs"] = ir.DictAttr.get(attributes)


def _target_baseline_cpu(module: ir.Module) -> None:
    """Says so on each host function, because DSL 4.8's `export_to_c` has no option for it."""
    with module.context:
        cpu = ir.StringAttr.get(_BASELINE_CPU[platform.machine()])
        no_extensions = ir.Attribute.parse("#llvm.target_features<[]>")
    for each in module.body.operations:
        if isinstance(each, llvm.LLVMFuncOp):
            each.target_cpu, each.target_features = cpu, no_extensions


def trace(config: KernelConfig, arch: str, folder: Path) -> Traced:
    """Compile for `arch` into files in `folder`. This needs no GPU."""
    module = importlib.import_module(config.module)
    _, *parameters = inspect.signature(module.launch).parameters.values()
    types = {each.name: each.annotation for each in parameters} | getattr(config, "argument_types", {})
    options = (cute.EnableTVMFFI, cute.GPUArch(arch), cute.KeepPTX, cute.KeepCUBIN, DumpDir(str(folder)))
    host_object = folder / "kernel.o"
    with _DSL_LOCK:
        for function in (module.launch, module.kernel):
            function.set_name_prefix(
                f"gemm_amax_{config.name}", remove_cutlass_symbol=True, keep_mangled_name=False
            )
        arguments = map(_placeholder, types.values())
        compiled = cute.compile[options](
            module.launch, config, *arguments, trace_finalize_hooks=_keep_carveout
        )
        _target_baseline_cpu(compiled.ir_module)
        compiled.export_to_c(str(host_object), "with_pointers", export_only_tvm_ffi_symbols=True)
    return Traced(host_object, next(folder.glob("*.ptx")), next(folder.glob("*.cubin")))


def link(host_object: Path) -> Path:
    """The CUDA runtime and TVM-FFI stay unresolved: the library uses the ones in the loading process."""
    library = host_object.with_suffix(".so")
    runtime = Path(find_runtime_libraries(enable_tvm_ffi=False)[0]).with_name(
        "libcuda_dialect_runtime_static.a"
    )
    compiler = shlex.split(os.environ.get("CC", "cc"))
    includes = [f"-I{folder}" for folder in libinfo.include_paths()]
    sources = map(str, (Path(__file__).with_name("entries.c"), host_object, runtime))
    command = [
        *compiler,
        "-O2",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic,--wrap=cuda_dialect_assert_success",
        *includes,
        *sources,
        "-o",
        str(library),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise RuntimeError(
            f"linking a kernel needs a C compiler, and {compiler[0]!r} was not found: install one or set CC"
        ) from error
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"{compiler[0]} could not link a kernel:\n{error.stderr}") from error
    return library
