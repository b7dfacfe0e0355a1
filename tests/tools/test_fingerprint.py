"""A fingerprint follows what the GPU would be given, and no name."""

import copy
import json
from dataclasses import dataclass

import pytest

from api_base import cache
from tools.fingerprint import compare, kernels, tree
from tools.fingerprint.__main__ import main
from tools.fingerprint.memory import Memory
from tools.fingerprint.recorder import Recorder

pytestmark = pytest.mark.compiler

ARCH = "sm_120a"
SOURCE = """{preface}
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import AddressSpace, Constexpr, Int32, Int64


@cute.jit
def launch(config: Constexpr, {word}: Int64, stream: CUstream):
    kernel({word} + 8).launch(grid=({ctas}, 1, 1), block=(32, 1, 1), stream=stream)


@cute.kernel
def kernel({word}: Int64):
    cute.make_tensor(cute.make_ptr(Int32, {word}, AddressSpace.gmem), 1)[0] = {constant}
"""
VARIANTS = {
    "first": {},
    "renamed_and_moved": {"word": "target", "preface": "\n" * 20},
    "other_constant": {"constant": 8},
    "other_grid": {"ctas": 5},
}


@dataclass(frozen=True)
class Config:
    module: str
    name: str


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """The fingerprint of each variant of a small kernel, with one launch for a plan."""
    folder, libraries, found = tmp_path_factory.mktemp("toys"), {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cache.FOLDER_VARIABLE, str(folder))
        for name, changes in VARIANTS.items():
            fields = {"preface": "", "word": "address", "ctas": 3, "constant": 7} | changes
            (folder / f"toy_{name}").mkdir()
            (folder / f"toy_{name}" / "__init__.py").write_text(SOURCE.format(**fields))
            patch.syspath_prepend(folder)
            libraries[name] = tree.build(Config(f"toy_{name}", name), ARCH)
    memory = Memory()
    recorder = Recorder(libraries, memory)
    for name, library in libraries.items():
        memory.forget_names()
        recorder.steps = []
        cache.open_library(library).launch(memory.allocate(16), 0)
        described = {ARCH: {name: kernels.describe(library)}}
        found[name] = {"only": "", "kernels": described, "plans": {"GPU": {"store": recorder.steps}}}
    return found


def changes(a, b):
    return [(each.label, bool(each.after)) for each in compare.kernel_changes(a, b)], compare.plan_changes(
        a, b
    )


def test_names_files_lines_and_addresses_do_not_count(toys):
    assert toys["first"]["plans"]["GPU"]["store"][0]["parameters"] == ["#0[16]+8"]
    assert changes(toys["first"], toys["renamed_and_moved"]) == ([], {})


def test_a_constant_shows_in_the_code(toys):
    in_kernels, in_plans = changes(toys["first"], toys["other_constant"])
    assert in_kernels == [("first", False), ("other_constant", True)]
    assert list(in_plans) == ["GPU first -> other_constant: code"]


def test_a_grid_shows_in_the_plan_alone(toys):
    expected = {"GPU first -> other_grid: grid": ["store: grid [3, 1, 1] -> [5, 1, 1]"]}
    assert changes(toys["first"], toys["other_grid"]) == ([], expected)


def test_only_a_subset_may_lack_kernels(toys):
    whole, part = copy.deepcopy(toys["first"]), copy.deepcopy(toys["first"])
    whole["kernels"][ARCH] |= toys["other_constant"]["kernels"][ARCH]
    whole["plans"]["GPU"]["store"][:0] = toys["other_constant"]["plans"]["GPU"]["store"]
    part["plans"]["GPU"]["store"][:0] = [{"left_out": "whatever it is called now"}]
    assert changes(whole, part | {"only": "first"}) == ([], {})
    assert changes(whole, part)[0] == [("other_constant", False)]


def test_the_command_records_a_public_call_and_fails_on_a_change(tmp_path, capsys):
    a, b = tmp_path / "a.json", tmp_path / "b.json"
    label = "dequantize mxfp4 bfloat16 (8192,4096)"
    main([str(a), "--arch", ARCH, "--only", "dequantize.*mxfp4.*bf16", "--problems", "^dequantize mxfp4"])
    taken = json.loads(a.read_text())
    launch, last = taken["plans"]["SM120"][label]
    assert {f"x[{8192 * 2048}]+0", last["results"][0].split()[0]} <= set(launch["parameters"])
    assert main(["compare", str(a), str(a)]) == 0
    launch["shared_bytes"] += 16
    b.write_text(json.dumps(taken))
    assert main(["compare", str(a), str(b)]) == 1
    assert f"{label}: shared_bytes" in capsys.readouterr().out
