"""Installed outside the checkout, from a wheel or a git URL, the library runs an example."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.calls import ROOT, python

PACKAGES = {"api_base", "gemm_amax", "gemm_amax_kernels"}
RUN_EXAMPLE = f"""
import importlib, json, runpy
runpy.run_path("wrapper.py", run_name="__main__")
print(json.dumps([importlib.import_module(name).__file__ for name in {sorted(PACKAGES)}]))
"""


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that uncommitted work is tested and the checkout stays clean."""
    products = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=products)


def wheel(source):
    python("-m", "build", "--wheel", "--no-isolation", cwd=source)
    (built,) = (source / "dist").glob("*.whl")
    return built


def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    # Inside a git hook, these variables would point the commands at the real repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for command in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        subprocess.run(
            ["git", *identity, *command], cwd=source, env=environment, check=True, capture_output=True
        )
    return f"git+{source.as_uri()}"


def shipped_files(folder):
    return {
        path.relative_to(folder) for pattern in ("*.py", "*.c", "py.typed") for path in folder.rglob(pattern)
    }


@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_copy_runs_an_example(package, source, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    python("-m", "pip", "install", *offline, "--target", site, package(source), cwd=elsewhere)

    # In particular there is no `kernels`, which would overwrite the PyPI package of that name.
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == PACKAGES
    for folder in (source / "api_base", source / "gemm_amax", source / "kernels" / "gemm_amax_kernels"):
        assert shipped_files(site / folder.name) == shipped_files(folder)

    shutil.copy(source / "examples" / "wrapper.py", elsewhere)
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    *report, imported = python("-c", RUN_EXAMPLE, cwd=elsewhere, PYTHONPATH=search_path).splitlines()
    assert report[-1].endswith("ok")
    assert {Path(file).parent.parent for file in json.loads(imported)} == {site}
