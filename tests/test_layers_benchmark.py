"""The layers suite at small sizes on the CPU, with a stand-in for humming."""

import dataclasses
import json
import sys
import types

import pytest
import torch

from benchmarks import humming_layers, report
from benchmarks.harness import run_case
from benchmarks.linears import Recipe
from benchmarks.operands import MXFP4, NVFP4
from benchmarks.peers import CUBLAS_BF16
from benchmarks.suites import layers
from gemm_amax.nn import BlockScaledLinear
from tests.test_benchmarks import CPU, fake_timer

SUITE = dataclasses.replace(layers.SUITE, timer=fake_timer)
EXACT = ["exact MXFP8", "exact MXFP4", "exact NVFP4"]
FAST = ["fast MXFP8", "fast MXFP4"]
HUMMING = ["humming MXFP8", "humming MXFP4", "humming NVFP4", "humming-FP8 MXFP4"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(layers, "MODELS", {"one": ((160, 128), (128, 192)), "two": ((128, 128), (192, 64))})
    monkeypatch.setattr(layers, "MS", {"one": (1, 70), "two": (3,)})
    monkeypatch.setattr(
        layers, "CONTENDERS", {name: layers.CONTENDERS[name] for name in EXACT + FAST + HUMMING}
    )
    for package in ("humming", "humming.layer"):
        monkeypatch.setitem(sys.modules, package, None)


def run():
    return [row for case in SUITE.cases(CPU) for row in run_case(case, SUITE)]


def having(status, rows):
    return {row.contender for row in rows if row.status == status}


@pytest.mark.parametrize(("factor", "refused"), [(1.0, []), (1.007, EXACT), (1.02, EXACT + FAST)])
def test_one_wrong_row_of_one_projection_is_refused(factor, refused, monkeypatch):
    honest = BlockScaledLinear.forward

    def spoiled(layer, x):
        y = honest(layer, x)
        if layer.in_features != 128:
            y[-1] *= factor
        return y

    monkeypatch.setattr(BlockScaledLinear, "forward", spoiled)
    rows = run()
    assert having("refused", rows) == set(refused)
    assert having("timed", rows) == {CUBLAS_BF16, *EXACT, *FAST} - set(refused)
    assert having("absent", rows) == set(HUMMING)


def test_a_layer_that_cannot_be_built_fails_alone():
    layers.CONTENDERS["mismatched"] = Recipe(MXFP4, activations=NVFP4)
    rows = run()
    assert having("refused", rows) == {"mismatched"}
    assert having("timed", rows) == {CUBLAS_BF16, *EXACT, *FAST}


@pytest.fixture
def humming(monkeypatch):
    """Layers that multiply by `factor` times the weight, and the M that each compilation was asked for."""
    state = types.SimpleNamespace(factor=1.0, compiled=[])

    def repack(weight, fp8):
        def layer(x, tuning_config):
            assert len(x) in [m for _, m, _ in json.loads(tuning_config)]
            x = x.float()
            if fp8:
                scales = x.abs().amax(1, keepdim=True) / 448
                x = (x / scales).to(torch.float8_e4m3fn).float() * scales
            return (state.factor * x @ weight.values.float().T).bfloat16()

        layer.humming_config, layer.weight = types.SimpleNamespace(to_str=str), weight.values
        return layer

    def prepare_kernels(config, tuning_config, device):
        state.compiled.append([m for _, m, _ in json.loads(tuning_config)])

    modules = {
        "humming": {},
        "humming.layer": {},
        "humming.tune": {"get_heuristics_config": lambda config, shape_m: {}},
        "humming.kernel.humming": {"HummingKernel": types.SimpleNamespace(prepare_kernels=prepare_kernels)},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    monkeypatch.setattr(humming_layers, "_repack", repack)
    return state


@pytest.mark.parametrize(("factor", "refused"), [(1.0, []), (1.015, HUMMING[:3]), (1.06, HUMMING)])
def test_humming_is_held_to_its_own_bounds(factor, refused, humming):
    humming.factor = factor
    rows = run()
    assert having("refused", rows) == set(refused)
    assert having("timed", rows) == {CUBLAS_BF16, *layers.CONTENDERS} - set(refused)


def test_humming_compiles_each_projection_once_for_the_ms_in_use(humming):
    run()
    assert humming.compiled == [[1, 70]] * 8 + [[3]] * 8


def test_the_report_has_tables_of_contender_by_m_for_each_model(tmp_path):
    text = report.write(SUITE, run(), report.Environment("Some card", "2000-01-01", {}), tmp_path)
    assert "| one, µs; M = | 1 | 70 |\n| --- | --: | --: |\n| cuBLAS bfloat16 | 10.0 | 10.0 |" in text
    assert "| vs cuBLAS bfloat16; M = | 1 | 70 |\n| --- | --: | --: |\n| exact MXFP8 | 0.50 | 0.50 |" in text
    assert "| vs cuBLAS bfloat16; M = | 3 |\n| --- | --: |\n| exact MXFP8 | 0.50 |" in text
    assert "| humming NVFP4 | absent | absent |" in text
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")
