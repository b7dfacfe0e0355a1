"""The kernel cache, with the real compiler. No GPU is needed: libraries are loaded but not launched."""

import hashlib
import io
import os
import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch

from api_base import cache
from gemm_amax import _build
from gemm_amax_kernels.config.formats import MXFP4, NVFP4
from gemm_amax_kernels.config.passes import DecodeConfig
from tests.support.calls import ROOT, python

pytestmark = pytest.mark.compiler

CONFIG, ARCH = DecodeConfig(NVFP4), "sm_90a"
LOAD = """
import sys
from api_base import cache
from gemm_amax_kernels.config.formats import NVFP4
from gemm_amax_kernels.config.passes import DecodeConfig
assert all(map(callable, cache.load(DecodeConfig(NVFP4), "sm_90a")))
print("compiled" if sys.modules.get("cutlass") else "cached")
"""
HIDE_COMPILER = "import sys; sys.modules['cutlass'] = None"
# Root ignores a folder's permissions unless it gives up this capability.
UNPRIVILEGED = (
    ("setpriv", "--bounding-set=-dac_override") if sys.platform == "linux" and os.geteuid() == 0 else ()
)


def load_in_new_process(root, before="", **options):
    return python("-c", before + LOAD, GEMM_AMAX_CACHE_DIR=str(root), **options).strip()


@pytest.fixture
def entry(tmp_path):
    return cache.ensure(CONFIG, ARCH, tmp_path)


@pytest.fixture
def traces(monkeypatch):
    from api_base import compiler

    seen, trace = [], compiler.trace
    monkeypatch.setattr(compiler, "trace", lambda *arguments: seen.append(arguments) or trace(*arguments))
    return seen


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_shows_the_progress_of_compiling(entry, tmp_path, monkeypatch, traces, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setattr(cache, "load", cache.load.__wrapped__)
    cache.load_all([CONFIG], ARCH)
    assert not stderr.getvalue()
    cache.load_all([CONFIG, DecodeConfig(MXFP4)], ARCH)
    assert len(traces) == 1
    shown = stderr.getvalue()
    assert re.search(r"compiling kernels.* 0/1 .* 1/1 ", shown, re.DOTALL) if is_terminal else not shown


def test_a_second_process_neither_compiles_nor_imports_the_compiler(entry, tmp_path):
    assert load_in_new_process(tmp_path) == "cached"


def test_two_processes_at_once_write_one_entry(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert "compiled" in list(pool.map(load_in_new_process, [tmp_path] * 2))
    assert [path for path in (tmp_path / ARCH).iterdir() if path.suffix != ".lock"] == [
        cache.find(CONFIG, ARCH, tmp_path)
    ]


def test_threads_that_miss_together_compile_once_for_each_kernel(tmp_path, traces):
    start = threading.Barrier(4)

    def ensure(config):
        start.wait()
        return cache.ensure(config, ARCH, tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ensure, [CONFIG, DecodeConfig(MXFP4)] * 2))) == 2
    assert len(traces) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]],
    ids=["truncated", "empty", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(entry, tmp_path, traces, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.find(CONFIG, ARCH, tmp_path) is None
    assert callable(cache.open_library(cache.ensure(CONFIG, ARCH, tmp_path)).launch)
    assert len(traces) == 1


def test_a_read_only_folder_serves_what_it_has_and_the_rest_is_built_elsewhere(entry, tmp_path):
    expect_warning = "import pytest; caught = pytest.warns(match='cannot write'); caught.__enter__()"
    entry.parent.chmod(0o555)
    assert load_in_new_process(tmp_path, launcher=UNPRIVILEGED) == "cached"
    entry.parent.chmod(0o755)
    for path in list(entry.parent.iterdir()):
        path.unlink()
    entry.parent.chmod(0o555)
    script = expect_warning + LOAD + "caught.__exit__(None, None, None)"
    assert python("-c", script, launcher=UNPRIVILEGED, GEMM_AMAX_CACHE_DIR=str(tmp_path)) == "compiled\n"
    assert not list(entry.parent.iterdir())


def test_a_host_without_the_compiler_loads_a_copied_folder(entry, tmp_path):
    copy = tmp_path / "copy"
    (copy / ARCH).mkdir(parents=True)
    (copy / ARCH / entry.name).write_bytes(entry.read_bytes())
    assert load_in_new_process(copy, before=HIDE_COMPILER) == "cached"


def test_a_miss_without_the_compiler_says_what_to_build(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "compiler_version", lambda: None)
    with pytest.raises(RuntimeError, match=r"decode_nvfp4 .*`python -m gemm_amax build --arch sm_90a`"):
        cache.ensure(CONFIG, ARCH, tmp_path)


def test_the_key_covers_options_target_and_source(entry, tmp_path, monkeypatch):
    assert cache.find(CONFIG, ARCH, tmp_path) == entry
    assert cache.find(DecodeConfig(MXFP4), ARCH, tmp_path) is None
    assert cache.find(CONFIG, "sm_100a", tmp_path) is None
    monkeypatch.setattr(cache, "_source_digest", lambda module: b"edited")
    assert cache.find(CONFIG, ARCH, tmp_path) is None


@pytest.mark.parametrize(
    ("own", "intact", "expected"),
    [
        ("4.8.0", ["4.8.0-cu13", "4.9.1-cu13"], "4.8.0-cu13"),
        ("4.8.0", ["4.9.0-cu13", "4.9.1-cu13", "4.10.0-cu13"], "4.9.1-cu13"),
        ("4.9.1", ["4.8.0-cu13", "4.9.1-cu12"], "4.8.0-cu13"),
        ("4.9.1", ["4.7.0-cu13", "4.8.0-cu12", "4.10.0-cu13"], None),
        ("4.10.0", ["4.9.1-cu13", "4.10.0-cu13"], "4.10.0-cu13"),
    ],
)
def test_an_intact_entry_of_another_supported_version_stands_in(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, own: str, intact: list[str], expected: str | None
) -> None:
    def path(compiler: str) -> Path:
        return tmp_path / ARCH / f"{cache._stem(CONFIG)}-{compiler}.so"

    monkeypatch.setattr(cache, "compiler_version", lambda: own)
    monkeypatch.setattr(cache, "compiler_flavour", lambda: 13)
    (tmp_path / ARCH).mkdir()
    for compiler in (own, "4.9.2"):
        path(f"{compiler}-cu13").write_bytes(b"damaged")
    for compiler in intact:
        path(compiler).write_bytes(hashlib.sha256().digest())
    assert cache.find(CONFIG, ARCH, tmp_path) == (expected and path(expected))


def test_the_supported_versions_are_those_that_pip_may_install() -> None:
    (declared,) = re.findall(rf'"{cache.COMPILER}([<>=][^;"]*)', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert declared == cache.SUPPORTED_VERSIONS


def with_driver(folder, version):
    """An environment whose CUDA driver has one function, so that it cannot start a context."""
    source = folder / "driver.c"
    source.write_text(f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.skipif(torch.version.cuda is not None, reason="torch would load the stand-in driver too")
@pytest.mark.parametrize("driver", [None, 12090, 13000])
def test_the_flavour_is_the_one_that_the_compiler_picks(tmp_path, driver):
    script = """
import sys
from api_base import cache
flavour = cache.compiler_flavour()
assert "cutlass" not in sys.modules
from cutlass import CUDA_VERSION
assert flavour == CUDA_VERSION.major, (flavour, CUDA_VERSION)
"""
    python("-c", script, **(with_driver(tmp_path, driver) if driver else {}))


def test_the_key_covers_the_flavour(entry, tmp_path, monkeypatch):
    other = {12: 13, 13: 12}[cache.compiler_flavour()]
    monkeypatch.setattr(cache, "compiler_flavour", lambda: other)
    assert cache.find(CONFIG, ARCH, tmp_path) is None


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Makes this a host without the compiler, that has a driver and the entries of some compilers."""

    def arrange(driver, *compilers):
        monkeypatch.setattr(cache, "compiler_version", lambda: None)
        monkeypatch.setattr(cache, "_driver_runs", lambda flavour: flavour <= driver)
        (tmp_path / ARCH).mkdir()
        for compiler in compilers:
            (tmp_path / ARCH / f"{cache._stem(CONFIG)}-{compiler}.so").write_bytes(hashlib.sha256().digest())

    return arrange


@pytest.mark.parametrize(("driver", "expected"), [(12, "4.9.10-cu12"), (13, "4.9.10-cu13")])
def test_a_host_without_the_compiler_takes_the_newest_that_its_driver_runs(
    copied, tmp_path, driver, expected
):
    copied(driver, "4.9.2-cu12", "4.9.2-cu13", "4.9.10-cu12", "4.9.10-cu13", "4.9.11-cu14")
    assert cache.ensure(CONFIG, ARCH, tmp_path).name.endswith(f"-{expected}.so")


def test_entries_that_are_too_new_for_the_driver_are_named_as_the_reason(copied, tmp_path):
    copied(12, "4.9.0-cu13")
    with pytest.raises(RuntimeError, match=r"decode_nvfp4 .*needs a driver for CUDA 13.*libs-cu13"):
        cache.ensure(CONFIG, ARCH, tmp_path)


TOY_SOURCES = {
    "api_base/compiler.py": "",
    "api_base/any_name.c": "",
    "toy/__init__.py": "",
    "toy/one/__init__.py": "from . import by_package",
    "toy/one/by_package.py": "",
    "toy/one/kernel.py": "import absent_dsl, toy.two.plain\nfrom toy.two.named import value",
    "toy/two/__init__.py": "",
    "toy/two/plain.py": "def function():\n    from ..three import late as other",
    "toy/two/named.py": "from toy.one import kernel\nvalue = 1",
    "toy/three/late.py": "",
    "toy/one/unused.py": "",
}


@pytest.fixture
def toy_digest(tmp_path, monkeypatch):
    """Of a new copy of TOY_SOURCES, in which the files named have one more line."""

    def digest(*edited):
        root = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, text in TOY_SOURCES.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n# edited" * (name in edited))
        monkeypatch.syspath_prepend(root)
        monkeypatch.setattr(cache, "__file__", str(root / "api_base" / "cache.py"))
        return cache._source_digest.__wrapped__("toy.one.kernel")

    return digest


def test_the_digest_covers_what_a_kernel_imports_and_the_build_steps(toy_digest):
    original = toy_digest()
    assert [name for name in TOY_SOURCES if toy_digest(name) == original] == ["toy/one/unused.py"]
    assert "toy" not in sys.modules


def test_the_digest_is_the_same_on_every_python_and_in_every_folder(toy_digest):
    assert toy_digest().hex()[:16] == "2fc301eea75a8e1a"


def test_a_missing_linker_is_named_and_leaves_nothing_half_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"C compiler.*no-such-compiler"):
        cache.ensure(CONFIG, ARCH, tmp_path)
    assert {path.suffix for path in (tmp_path / ARCH).iterdir()} <= {".lock"}


STALL = """
import sys
from api_base import compiler
compiler.trace = lambda *_: print(flush=True) or sys.stdin.read()
"""


@pytest.fixture
def build_nothing(tmp_path, monkeypatch):
    """Runs `build` when no kernel is missing, and returns the scratch folders that remain."""
    monkeypatch.setattr(_build, "missing_kernels", lambda arch, root: [])

    def build():
        assert _build.build([ARCH], tmp_path) == 0
        return set(tmp_path.glob("*/building-*"))

    return build


def leave(folder):
    folder.mkdir(parents=True)
    (folder / "kernel.o").touch()
    return folder


def test_debris_goes_once_its_builder_is_killed_and_not_before(tmp_path, build_nothing):
    command = [sys.executable, "-c", STALL + LOAD]
    environment = os.environ | {cache.FOLDER_VARIABLE: str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as builder:
        builder.stdout.readline()
        assert len(build_nothing()) == 1
        builder.kill()
    with filelock.FileLock(tmp_path / ARCH / "another_kernel.lock"):
        assert not build_nothing()


def test_a_miss_clears_debris_of_every_target_and_nothing_else(tmp_path):
    _, foreign = (leave(tmp_path / name / "building-kernel-k3x_9a1q") for name in ("sm_100a", "notes"))
    cache.ensure(CONFIG, ARCH, tmp_path)
    assert list(tmp_path.glob("*/building-*")) == [foreign]


def test_debris_in_a_read_only_folder_is_no_error(tmp_path):
    scratch = leave(tmp_path / ARCH / "building-kernel-k3x_9a1q")
    scratch.parent.chmod(0o555)
    script = "from api_base import cache; cache.clear_debris(cache.folder())"
    python("-c", script, launcher=UNPRIVILEGED, GEMM_AMAX_CACHE_DIR=str(tmp_path))
    assert scratch.exists()


@pytest.mark.parametrize(
    "arch", ["sm_120a", *(pytest.param(each, marks=pytest.mark.slow) for each in (ARCH, "sm_100a"))]
)
def test_build_fills_the_cache_and_info_reports_it(tmp_path, arch):
    def command(*arguments):
        strict = ("-W", "error::DeprecationWarning")
        return python(*strict, "-m", "gemm_amax", *arguments, GEMM_AMAX_CACHE_DIR=str(tmp_path))

    assert f"{arch:14}0 of" in command("info")
    assert "(0 newly built)" not in command("build", "--arch", arch)
    assert "(0 newly built)" in command("build", "--arch", arch)
    sizes = [path.stat().st_size for path in tmp_path.glob("*/*.so")]
    assert f"{arch:14}{len(sizes)} of {len(sizes)} kernels" in command("info")
    assert sum(sizes) <= 30e6


def test_build_refuses_an_unknown_target():
    command = [sys.executable, "-m", "gemm_amax", "build", "--arch", "sm_80"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "sm_90a" in done.stderr
