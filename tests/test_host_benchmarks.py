"""The suites that time layers on the host, at small sizes on the CPU."""

import dataclasses
import functools
import sys

import pytest
import torch

from benchmarks import timing
from benchmarks.harness import run_case
from benchmarks.suites import SUITES, generate, layer_host, new_m, stack_host
from gemm_amax.nn import BlockScaledLinear
from tests.test_benchmarks import CPU, fake_timer
from tests.test_nn_benchmark import SMALL

COUNTS = {  # of cases, and of quantized contenders in each
    "layer_host": (2, 5),
    "new_m": (1, 2),
    "stack_host": (1, 2),
    "generate": (2, 1),
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    torch.manual_seed(0)
    for module in (layer_host, new_m):
        monkeypatch.setattr(module, "N", 32)
        monkeypatch.setattr(module, "K", 64)
    monkeypatch.setattr(new_m, "LARGEST_M", 1025)
    monkeypatch.setattr(new_m, "_unused_ms", functools.cache(new_m._unused_ms.__wrapped__))
    monkeypatch.setattr(stack_host, "LAYERS", 3)
    monkeypatch.setattr(stack_host, "WIDTH", 64)
    monkeypatch.setattr(generate, "SHAPE", SMALL)
    monkeypatch.setattr(generate, "BATCHES", (1, 3))
    monkeypatch.setattr(generate, "NEW_TOKENS", 3)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


def statuses(name, timer=fake_timer):
    suite = dataclasses.replace(SUITES[name], timer=timer)
    return [[row.status for row in run_case(case, suite)] for case in suite.cases(CPU)]


@pytest.mark.parametrize(("factor", "status"), [(1.0, "timed"), (1.05, "refused")])
@pytest.mark.parametrize("name", COUNTS)
def test_only_right_layers_are_timed(name, factor, status, monkeypatch):
    honest = BlockScaledLinear.forward
    monkeypatch.setattr(BlockScaledLinear, "forward", lambda layer, x: honest(layer, x) * factor)
    cases, quantized = COUNTS[name]
    assert statuses(name) == [["timed", *[status] * quantized]] * cases


def test_a_dropped_bias_is_refused(monkeypatch):
    honest = BlockScaledLinear.__init__

    def without_bias(layer, weight, bias, **options):
        honest(layer, weight, **options)

    monkeypatch.setattr(BlockScaledLinear, "__init__", without_bias)
    assert statuses("layer_host") == [["timed"] * 6, ["timed", *["refused"] * 5]]


def test_gradients_are_off_while_a_suite_is_timed_and_on_afterwards():
    modes = []

    def timer(calls):
        modes.extend(call().requires_grad for call in calls.values())
        return fake_timer(calls)

    statuses("layer_host", timer)
    assert (set(modes), torch.is_grad_enabled()) == ({False}, True)


def test_every_timed_call_has_an_m_that_no_layer_has_met():
    met, timed = [], []

    def timer(calls):
        start = len(met)
        samples = new_m.SUITE.timer(calls)
        timed.extend(met[start:])
        return samples

    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, args: met.append(len(args[0]))):
        statuses("new_m", timer)
    assert len(timed) == 9 * new_m.ROTATIONS * new_m.CALLS_PER_TURN
    assert {met.count(m) for m in timed} == {1}
    with pytest.raises(RuntimeError, match="used up the row counts"):
        statuses("new_m")


def test_each_stack_is_compiled_once_and_by_itself():
    def timer(calls):
        with torch.compiler.set_stance("fail_on_recompile"):
            return timing.host_time(calls, calls_per_turn=1, rotations=1)

    with torch._dynamo.config.patch(recompile_limit=1):
        assert statuses("stack_host", timer) == [["timed"] * 3]


def test_without_transformers_generate_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert statuses("generate", generate.SUITE.timer) == [["absent", "absent"]]


def test_wall_time_waits_for_the_gpu_and_is_shared_among_a_batch(monkeypatch):
    clock, queued = [0.0], []

    def synchronize():
        clock[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    queued.append(100.0)
    assert timing.wall_time({"batch": timing.Batch(lambda: queued.append(8.0), 4)}, 2) == {
        "batch": [2e6, 2e6]
    }
