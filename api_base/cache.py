"""Compiled kernels on disk.

An entry is one shared library, `<arch>/<name>-<key>-<compiler version>.so`, followed by the SHA-256 of
its bytes, which the dynamic loader ignores. It appears by an atomic rename, so readers take no lock.
The key covers the kernel's options, its source and the host's processor family.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import tempfile
import warnings
from pathlib import Path

import filelock
import platformdirs
from packaging.version import Version

from api_base import sources
from api_base.kernel import Kernel, KernelConfig

FOLDER_VARIABLE = "GEMM_AMAX_CACHE_DIR"
COMPILER = "nvidia-cutlass-dsl"
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("gemm-amax")
    return Path(chosen).expanduser().absolute()


@functools.cache
def compiler_version() -> str | None:
    """None on a host that only runs kernels."""
    return importlib.metadata.version(COMPILER) if importlib.util.find_spec("cutlass") else None


@functools.cache
def _source_digest(module: str) -> bytes:
    """Of what goes into a library: the files that its module imports, and the build steps."""
    here = Path(__file__).parent
    files = sources.imported_files(module)
    files |= {file.name: file for file in (here / "compiler.py", *here.glob("*.c"))}
    texts = (f"{name}\0{files[name].read_text('utf-8')}" for name in sorted(files))
    return hashlib.sha256("\0".join(texts).encode()).digest()


def _stem(config: KernelConfig) -> str:
    key = hashlib.sha256(_source_digest(config.module) + f"{config!r} {platform.machine()}".encode())
    return f"{config.name}-{key.hexdigest()[:16]}"


def _is_intact(path: Path) -> bool:
    """Loading a truncated library would kill the process, so every one is checked first."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def find(config: KernelConfig, arch: str, root: Path) -> Path | None:
    """The entry built by this host's compiler or, if it has none, by the newest."""
    candidates = (root / arch).glob(f"{_stem(config)}-{compiler_version() or '*'}.so")
    by_age = sorted(candidates, key=lambda path: Version(path.stem.rpartition("-")[2]), reverse=True)
    return next(filter(_is_intact, by_age), None)


def _build(config: KernelConfig, arch: str, root: Path) -> Path:
    from api_base import compiler

    path = root / arch / f"{_stem(config)}-{compiler_version()}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock only spares work: of all who miss at once, one compiles.
    with filelock.FileLock(path.with_suffix(".lock")):
        if not _is_intact(path):
            with tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as scratch:
                library = compiler.link(compiler.trace(config, arch, Path(scratch)).host_object)
                content = library.read_bytes()
                library.write_bytes(content + hashlib.sha256(content).digest())
                library.replace(path)
    return path


def ensure(config: KernelConfig, arch: str, root: Path) -> Path:
    """The entry's path, after building it if it is missing or damaged."""
    if path := find(config, arch, root):
        return path
    if compiler_version() is None:
        raise RuntimeError(
            f"the kernel {config.name} for {arch} is missing from {root} (or damaged, or from another "
            f"release), and {COMPILER} is not installed to build it. Install that, or run "
            f"`python -m gemm_amax build --arch {arch}` with this release on any Linux machine that has it, "
            f"and point {FOLDER_VARIABLE} at a copy of the folder it fills."
        )
    return _build(config, arch, root)


def open_library(path: Path) -> Kernel:
    import tvm_ffi

    # The library leaves TVM-FFI's symbols for the process to supply. CUDA's come from torch.
    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    library = tvm_ffi.load_module(str(path))
    return Kernel(*(library[name] for name in Kernel._fields))


@functools.cache
def load(config: KernelConfig, arch: str) -> Kernel:
    try:
        return open_library(ensure(config, arch, folder()))
    except OSError as error:
        warnings.warn(
            f"cannot write to the kernel cache ({error}), so {config.name} is built for this process only. "
            f"Point {FOLDER_VARIABLE} at a folder that can be written.",
            stacklevel=2,
        )
    with tempfile.TemporaryDirectory() as scratch:
        return open_library(ensure(config, arch, Path(scratch)))
