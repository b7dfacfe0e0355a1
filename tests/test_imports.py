"""Imports point one way, and importing the package is free of side effects."""

import ast
from importlib.util import resolve_name

import pytest

from tests.calls import ROOT, python

KERNELS = "gemm_amax_kernels"
OPERATORS = ["_backends", "_operators", "_wrappers", "_product", "_quantizers", "_groupwise", "_reference"]
UPPER_LAYERS = ["gemm_amax.nn", "gemm_amax.float8", "gemm_amax._ops", "gemm_amax._tensor", "gemm_amax._gemm"]
FORBIDDEN = {
    "api_base": ["gemm_amax", KERNELS],
    "gemm_amax": ["tests", "examples", "benchmarks"],
    **{f"gemm_amax.{module}": UPPER_LAYERS for module in OPERATORS},
    "gemm_amax._ops": ["gemm_amax.nn", "gemm_amax.float8", "gemm_amax._tensor", "gemm_amax._gemm"],
    KERNELS: ["torch", "api_base", "gemm_amax"],
    f"{KERNELS}.common": [f"{KERNELS}.sm90", f"{KERNELS}.sm100"],
    f"{KERNELS}.sm90": [f"{KERNELS}.sm100", f"{KERNELS}.quantize"],
    f"{KERNELS}.sm100": [f"{KERNELS}.sm90", f"{KERNELS}.quantize"],
}


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def imports():
    """Each (importer, imported) in the source, those inside functions too."""
    for root, top in ((ROOT, "api_base"), (ROOT, "gemm_amax"), (ROOT / "kernels", KERNELS)):
        for path in (root / top).rglob("*.py"):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import):
                    yield from ((module, alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                    yield from ((module, f"{base}.{alias.name}") for alias in node.names)


def test_imports_point_one_way():
    edges = list(imports())
    assert any(within(importer, "gemm_amax") and within(imported, "api_base") for importer, imported in edges)
    backwards = [
        (importer, imported)
        for importer, imported in edges
        for package, forbidden in FORBIDDEN.items()
        if within(importer, package) and any(within(imported, other) for other in forbidden)
    ]
    assert backwards == []


def test_kernels_is_a_source_root_and_not_a_package():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_import_loads_no_compiler_and_starts_no_cuda(device):
    script = """
import sys, torch, gemm_amax
print("cutlass" in sys.modules, torch.cuda.is_initialized())
from tests.cases import Case
gemm_amax.gemm_amax_wrapper(*Case().build("cpu").inputs)
print("cutlass" in sys.modules, torch.cuda.is_initialized())
"""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert python("-c", script, **hidden).split() == ["False"] * 4


@pytest.mark.parametrize(
    "name", ["GemmAmax", "GemmAmaxSm90", "GemmAmaxSm100", "gemm_amax_wrapper", "gemm_amax_wrapper_sm100"]
)
def test_public_names(name):
    import gemm_amax

    assert name in gemm_amax.__all__
