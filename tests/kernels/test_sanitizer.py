"""compute-sanitizer finds no bad access and no race in the kernels."""

import os
import shutil

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from gemm_amax import capabilities, gemm, quantize
from tests.support.calls import compiled, python
from tests.support.cases import Case

pytestmark = pytest.mark.gpu

KERNEL_NAME = "gemm_amax"


def find_sanitizer():
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    assert path, "compute-sanitizer, from the CUDA toolkit, is neither on PATH nor in $CUDA_HOME/bin"
    return path


@pytest.mark.parametrize(
    ("tool", "summary"),
    [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "RACECHECK SUMMARY: 0 hazards")],
    ids=["memcheck", "racecheck"],
)
def test_sanitizer_finds_nothing(tool, summary):
    launcher = [
        find_sanitizer(),
        "--tool",
        tool,
        "--kernel-name",
        f"kns={KERNEL_NAME}",
        # cuda-bindings probes the driver for newer functions. A call of ours that fails raises anyway.
        "--report-api-errors",
        "no",
        "--error-exitcode",
        "1",
    ]
    # Without torch's pooling, each tensor is an allocation whose bounds the sanitizer knows.
    output = python(
        "-m", "tests.support.sanitizer_cases", launcher=launcher, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )
    assert "all results right" in output
    assert summary in output


def launched_kernels(call):
    """The kernels of a warm call."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def test_execute_launches_only_kernels_that_the_sanitizer_watches():
    problem = Case().build("cuda")
    op = compiled(problem)
    launched = launched_kernels(lambda: op.execute(*problem.tensors))
    assert launched
    assert [name for name in launched if KERNEL_NAME not in name] == []


@pytest.mark.parametrize("transposed", [False, True])
def test_quantize_and_dequantize_are_one_watched_kernel_each(transposed):
    x, amax = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda"), torch.ones((), device="cuda")
    launched = launched_kernels(lambda: quantize(x.T if transposed else x, "nvfp4", amax=amax).dequantize())
    assert [KERNEL_NAME in name for name in launched] == [True, True], launched


@pytest.mark.parametrize(("m", "precision"), [(16, "exact"), (2048, "exact"), (2048, "fast")])
def test_gemm_launches_only_kernels_that_the_sanitizer_watches(m, precision):
    a, b = (quantize(torch.ones(rows, 1024, device="cuda"), "mxfp8") for rows in (m, 2048))
    launched = launched_kernels(lambda: gemm(a, b, precision=precision))
    assert launched
    # Blackwell has no first launch to clear the new amax in, so torch does that.
    allowed = (KERNEL_NAME, "Memset", *["FillFunctor"] * (capabilities().backend == "sm100"))
    assert [name for name in launched if not any(part in name for part in allowed)] == []
