"""Compiled kernels on disk.

An entry is one shared library, `<arch>/<name>-<key>-<compiler version>-cu<flavour>.so`, followed by the
SHA-256 of its bytes, which the dynamic loader ignores. It appears by an atomic rename, so readers take no
lock. The key covers the kernel's options, its source and the host's processor family. The flavour is the
major version of CUDA that the compiler was made for.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import platformdirs
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from tqdm import tqdm

from api_base import sources
from api_base.kernel import Kernel, KernelConfig

FOLDER_VARIABLE = "GEMM_AMAX_CACHE_DIR"
COMPILER = "nvidia-cutlass-dsl"
SUPPORTED_VERSIONS = SpecifierSet(">=4.8,<4.10")  # of the compiler, as in pyproject.toml
_FLAVOURS = (12, 13)
_SCRATCH = "building-"  # then the entry's name, a hyphen and random characters
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("gemm-amax")
    return Path(chosen).expanduser().absolute()


@functools.cache
def compiler_version() -> str | None:
    """None on a host that only runs kernels."""
    return importlib.metadata.version(COMPILER) if importlib.util.find_spec("cutlass") else None


@functools.cache
def _driver_runs(flavour: int) -> bool:
    """True with no driver, where kernels are only built. The question starts no CUDA context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    version = ctypes.c_int()  # 12090 is CUDA 12.9
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return bool(failed) or flavour <= version.value // 1000


@functools.cache
def compiler_flavour() -> int | None:
    """The one that the DSL picks when it is imported: the newest installed that the driver runs."""
    installed = (n for n in _FLAVOURS if any(importlib.metadata.distributions(name=f"{COMPILER}-libs-cu{n}")))
    return max(filter(_driver_runs, installed), default=None)


def _can_build() -> bool:
    return compiler_version() is not None and compiler_flavour() is not None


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


def _own_entry(config: KernelConfig, arch: str, root: Path) -> Path:
    return root / arch / f"{_stem(config)}-{compiler_version()}-cu{compiler_flavour()}.so"


def _built_by(entry: Path) -> tuple[Version, int]:
    """The compiler's version and flavour."""
    *_, version, flavour = entry.stem.split("-")
    return Version(version), int(flavour.removeprefix("cu"))


def _entries(config: KernelConfig, arch: str, root: Path) -> Iterator[tuple[Path, Version, int]]:
    """Each intact one with its compiler's version and flavour, the newest first."""
    paths = sorted((root / arch).glob(f"{_stem(config)}-*-cu??.so"), key=_built_by, reverse=True)
    return ((path, *_built_by(path)) for path in paths if _is_intact(path))


def find(config: KernelConfig, arch: str, root: Path) -> Path | None:
    """The entry built by this host's compiler, or else the newest that can take its place.

    An entry needs nothing of the compiler that built it, so any supported version's will do. It must have
    this flavour, or one folder could not be filled for both. With no compiler, the driver has only to run it.
    """
    if not _can_build():
        return next(
            (path for path, _, flavour in _entries(config, arch, root) if _driver_runs(flavour)), None
        )
    if _is_intact(own := _own_entry(config, arch, root)):
        return own
    for path, version, flavour in _entries(config, arch, root):
        if flavour == compiler_flavour() and version in SUPPORTED_VERSIONS:
            return path
    return None


def clear_debris(root: Path) -> None:
    """Remove the scratch folders of builders that were killed.

    A builder holds its entry's lock for as long as it uses its folder, and no folder is used twice. So one
    whose lock has been free since it was listed is debris.
    """
    for scratch in list(root.glob(f"sm_*/{_SCRATCH}*")):
        entry = scratch.name.removeprefix(_SCRATCH).rpartition("-")[0]
        with contextlib.suppress(filelock.Timeout, OSError):  # in use, or not ours to remove
            with filelock.FileLock(scratch.with_name(f"{entry}.lock"), timeout=0):
                pass
            shutil.rmtree(scratch)


def _build(config: KernelConfig, arch: str, root: Path) -> Path:
    from api_base import compiler

    path = _own_entry(config, arch, root)
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_debris(root)
    # Of all who miss at once, one compiles. The lock also marks the scratch folder as in use.
    with filelock.FileLock(path.with_suffix(".lock")):
        if not _is_intact(path):
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=f"{_SCRATCH}{path.stem}-") as scratch:
                library = compiler.link(compiler.trace(config, arch, Path(scratch)).host_object)
                content = library.read_bytes()
                library.write_bytes(content + hashlib.sha256(content).digest())
                library.replace(path)
    return path


def ensure(config: KernelConfig, arch: str, root: Path) -> Path:
    """The entry's path, after building it if it is missing or damaged."""
    if path := find(config, arch, root):
        return path
    if _can_build():
        return _build(config, arch, root)
    if too_new := min((flavour for *_, flavour in _entries(config, arch, root)), default=None):
        raise RuntimeError(
            f"the kernel {config.name} for {arch} in {root} needs a driver for CUDA {too_new}, and this "
            f"host's is older. Update it, or run `python -m gemm_amax build --arch {arch}` with a "
            f"{COMPILER} that lacks {COMPILER}-libs-cu{too_new}, and copy the folder it fills."
        )
    raise RuntimeError(
        f"the kernel {config.name} for {arch} is missing from {root} (or damaged, or from another "
        f"release), and {COMPILER} is not installed for this host's CUDA to build it. Install that, or run "
        f"`python -m gemm_amax build --arch {arch}` with this release on any Linux machine that has it, "
        f"and point {FOLDER_VARIABLE} at a copy of the folder it fills."
    )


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


def load_all(configs: Sequence[KernelConfig], arch: str) -> None:
    """On a terminal, a bar shows the progress through those that have to be compiled."""
    is_shown = sys.stderr is not None and sys.stderr.isatty() and _can_build()
    missing = [each for each in configs if is_shown and not find(each, arch, folder())]
    if missing:
        for config in tqdm(missing, "gemm-amax is compiling kernels for its cache", unit="kernel"):
            load(config, arch)
    for config in configs:
        load(config, arch)
