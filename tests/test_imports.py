"""Importing the package is free of side effects. import-linter holds the direction of imports."""

import pytest
from packaging.version import Version

from tests.support.calls import ROOT, python


def test_kernels_is_a_source_root_and_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_import_loads_no_compiler_and_starts_no_cuda(device):
    script = """
import sys, torch, gemm_amax
print(bool({"cutlass", "transformers", "vllm"} & set(sys.modules)), torch.cuda.is_initialized())
from tests.support.cases import Case
gemm_amax.gemm_amax_wrapper(*Case().build("cpu").inputs)
print(bool({"cutlass", "transformers", "vllm"} & set(sys.modules)), torch.cuda.is_initialized())
"""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert python("-c", script, **hidden).split() == ["False"] * 4


@pytest.mark.parametrize(
    "name", ["GemmAmax", "GemmAmaxSm90", "GemmAmaxSm100", "gemm_amax_wrapper", "gemm_amax_wrapper_sm100"]
)
def test_public_names(name):
    import gemm_amax

    assert name in gemm_amax.__all__


def test_the_version_is_shown_by_info():
    from gemm_amax import __version__

    assert Version(__version__) > Version("0.1.0")
    assert f"gemm-amax     {__version__}\n" in python("-m", "gemm_amax", "info")
