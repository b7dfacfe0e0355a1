"""torch's private names are used in one file, and the installed torch has them all."""

import ast
import operator
import re
from pathlib import Path

import pytest
import torch

from api_base import torch_compat
from tests.support.calls import ROOT

PRIVATE = re.compile(r"(torch|Tensor|aten)(\.\w+)*\._(?!_)|.*\._(local_tensor|schema|op)$")


@pytest.mark.parametrize("path", torch_compat.USED)
def test_torch_has(path):
    name = path.removeprefix("_C.")
    if name.startswith("_cuda") and not torch.backends.cuda.is_built():
        # Every build ships the same type stubs.
        assert f"def {name}(" in (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text("utf-8")
    else:
        operator.attrgetter(path)(torch)


def test_a_missing_one_is_named_when_it_is_called(monkeypatch):
    monkeypatch.setattr(torch_compat, "USED", [])
    with pytest.raises(RuntimeError, match=r"torch\._C\._gone"):
        torch_compat._private("_C._gone")()


def names_in(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (base + alias.name for alias in node.names)


def test_no_other_file_uses_one():
    files = [path for package in ("api_base", "gemm_amax") for path in (ROOT / package).rglob("*.py")]
    assert {path.name for path in files if any(map(PRIVATE.match, names_in(path)))} == {"torch_compat.py"}
