"""What must hold under each supported DSL and TVM-FFI. CI runs all of this file under the oldest too."""

import ctypes
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

import gemm_amax_kernels
from api_base import cache
from api_base.kernel import KernelConfig
from gemm_amax._build import all_kernels
from gemm_amax._check.cases import CASES, Case, Setting
from gemm_amax._check.trial import _error
from tests.interpreted.harness import Library, library, memory_of
from tests.support import sm120
from tests.support.calls import preferring
from tools.fingerprint.cubin import Cubin
from tools.ptx_interpreter.runtime import LAUNCH, with_stand_in

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]

BY_NAME = {case.name: case for case in CASES}
FEW_ROWS = [
    "3 rows, bfloat16 × nvfp4, exact",
    "20 rows, mxfp8 × mxfp4, exact",
    "12 grouped, bfloat16 × nvfp4, exact",
]
ON_SM120S_TENSOR_CORES = [
    "many rows, mxfp8 × mxfp4, exact",
    "many rows, fp4 in E8M0 blocks of 16",
    "many grouped, nvfp4 × nvfp4, exact",
]


class Probe(NamedTuple):
    module: str = "tests.interpreted.probe"
    name: str = "probe"


@pytest.fixture
def probe() -> Library:
    return library(Probe(), "sm_90a")


def test_a_selected_number_keeps_its_type(probe: Library) -> None:
    words = torch.tensor([7, 7, 7, 7, 0x80000001], dtype=torch.uint32)
    with probe.runtime.interpreting(probe.ptx, memory_of([words])):
        probe.kernel.launch(words.data_ptr(), 0)
    assert words[:4].tolist() == [0x8, 0xFFFFFFF8, 0x3F800000, 2]


def test_no_kernel_selects_past_the_wrapper() -> None:
    files = Path(gemm_amax_kernels.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(r"\bselect_\b", file.read_text("utf-8"))] == ["ptx.py"]


def test_an_unused_result_drops_only_a_pure_instruction(probe: Library) -> None:
    assert "clz.b32" not in probe.ptx
    assert "12345" in probe.ptx


def launch_probe(folder: Path, on_launch: Callable[..., int]) -> None:
    """`on_launch` takes the place of cudaLaunchKernelExC."""
    from api_base import compiler

    path = compiler.link(with_stand_in(compiler.trace(Probe(), "sm_90a", folder).host_object))
    kernel, callback = cache.open_library(path), LAUNCH(on_launch)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "interpreter_launch")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    kernel.launch(0, 0)


def test_a_launch_that_cuda_refuses_raises(tmp_path: Path) -> None:
    with pytest.raises(Exception, match="719"):  # DSL 4.9 has a class of its own for it
        launch_probe(tmp_path, lambda *_: 719)


def test_the_carveout_reaches_the_driver(tmp_path: Path) -> None:
    seen = []
    launch_probe(tmp_path, lambda config, kernel, arguments: seen.append(kernel.contents.carveout) or 0)
    assert seen == [25]


def test_host_code_is_for_a_baseline_cpu(tmp_path: Path) -> None:
    """A launcher copies tensor maps, for which LLVM would take the building CPU's widest registers."""
    from api_base import compiler

    config = next(each for each in all_kernels("sm_100a") if ".gemm." in each.module)
    host_object = compiler.trace(config, "sm_100a", tmp_path).host_object
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", host_object], text=True)
    extensions = {"x86_64": r"\tv[a-z]+ .*%[xyz]mm", "aarch64": r"\bz\d+\.[bhsd]"}  # AVX, and SVE
    assert "with_pointers" in listing
    assert not re.search(extensions[platform.machine()], listing)


def one_of_each_module() -> list[Any]:
    first: dict[str, Any] = {}
    for arch in ("sm_90a", "sm_100a", "sm_120a"):
        for config in all_kernels(arch):
            first.setdefault(config.module, pytest.param(config, arch, id=f"{arch}-{config.name}"))
    return list(first.values())


@pytest.mark.slow
@pytest.mark.parametrize(("config", "arch"), one_of_each_module())
def test_each_family_compiles_and_spills_nothing(config: KernelConfig, arch: str, tmp_path: Path) -> None:
    from api_base import compiler

    assert Cubin(compiler.trace(config, arch, tmp_path).cubin.read_bytes()).facts()["spilled_bytes"] == 0


def assert_right(case: Case, gpu: str, request: pytest.FixtureRequest) -> None:
    trial = case.build(Setting(torch.device("cpu"), 128))  # by the reference, before the stand-in
    request.getfixturevalue(gpu)
    assert _error(trial, trial.call()) <= trial.bound


@pytest.mark.slow
@pytest.mark.usefixtures("cublas")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_is_right_on_sm100(case: Case, request: pytest.FixtureRequest) -> None:
    assert_right(case, "blackwell", request)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["hopper", "sm120"])
@pytest.mark.parametrize("name", FEW_ROWS)
def test_few_rows_are_right(name: str, gpu: str, request: pytest.FixtureRequest) -> None:
    assert_right(BY_NAME[name], gpu, request)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_SM120S_TENSOR_CORES)
def test_sm120s_tensor_cores_are_right(name: str, request: pytest.FixtureRequest) -> None:
    with sm120.forced("sm_120a") as offered:
        assert_right(BY_NAME[name], "sm120", request)
    assert offered


@pytest.mark.slow
def test_hoppers_dense_kernel_is_right(request: pytest.FixtureRequest) -> None:
    with preferring("dense"):
        assert_right(BY_NAME["100 rows, nvfp4 × nvfp4, exact"], "hopper", request)
