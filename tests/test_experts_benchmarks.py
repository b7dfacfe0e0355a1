"""The suites of experts at small sizes on the CPU, with stand-ins for the peers that need a GPU."""

import dataclasses
import json
import sys
import types

import pytest
import torch

import gemm_amax
from benchmarks import graphs, grouped, humming_layers, mixtures, peers, routings, triton_experts
from benchmarks.harness import run_case
from benchmarks.operands import MXFP4
from benchmarks.suites import expert_layer, experts
from gemm_amax import BlockScaledTensor
from gemm_amax.nn import BlockScaledExperts
from tests.test_benchmarks import CPU, fake_timer
from tests.test_layers_benchmark import having

SMALL = mixtures.Shape(experts=6, top=2, hidden=160, inner=96)
OURS, HUMMING = {grouped.EXACT, grouped.FAST}, {grouped.HUMMING, grouped.HUMMING_FP8}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(mixtures, "MODELS", {"small": SMALL})
    monkeypatch.setattr(mixtures, "TOKENS", (1, 9))
    monkeypatch.setattr(experts, "OTHER_TOKENS", ())
    monkeypatch.setattr(experts, "SKEWED_TOKENS", (5,))
    for module in (grouped, expert_layer):
        monkeypatch.setattr(module, "FEW_ROWS_LAPS", 1)
    for package in ("humming", "humming.layer", "triton_kernels"):
        monkeypatch.setitem(sys.modules, package, None)


def run(module):
    suite = dataclasses.replace(module.SUITE, timer=fake_timer)
    return [row for case in suite.cases(CPU) for row in run_case(case, suite)]


def install(modules, monkeypatch):
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))


def decode(elements, scales):
    format = "mxfp4" if 2 * elements.shape[-1] == 32 * scales.shape[-1] else "nvfp4"
    return BlockScaledTensor.from_plain(elements, scales, format).dequantize()


@pytest.mark.parametrize(("factor", "refused"), [(1.0, set()), (1.007, {grouped.EXACT}), (1.02, OURS)])
def test_one_wrong_row_of_the_second_product_is_refused(factor, refused, monkeypatch):
    honest = gemm_amax.grouped_gemm

    def spoiled(a, b, offs, **options):
        c, amax = honest(a, b, offs, **options)
        if a.shape[1] == SMALL.inner:
            c[-1] *= factor
        return c, amax

    monkeypatch.setattr(gemm_amax, "grouped_gemm", spoiled)
    rows = run(experts)
    assert having("refused", rows) == refused
    assert having("timed", rows) == {*OURS, peers.GROUPED_MM, graphs.MEMORY_FLOOR} - refused
    assert having("absent", rows) == HUMMING


@pytest.fixture
def humming(monkeypatch):
    """Layers that multiply by `factor` times what was loaded, and what each compilation was asked for."""
    state = types.SimpleNamespace(factor=1.0, compiled=[])

    class Layer:
        humming_config = types.SimpleNamespace(to_str=str)

        def __init__(self, shape_n, shape_k, num_experts, weight_config, input_config, **others):
            self.weight = torch.zeros(num_experts, shape_n, shape_k // 8, dtype=torch.int32)
            blocks = shape_k // weight_config["group_size"]
            self.weight_scale = torch.zeros(num_experts, shape_n, blocks, dtype=torch.uint8)
            self.casts = input_config is not None

        def transform(self):
            self.values = decode(self.weight.view(torch.uint8), self.weight_scale)

        def __call__(self, x, expert_layout, compute_config, tuning_config):
            assert {m: mode for _, m, mode in json.loads(tuning_config)}[len(x)] == json.loads(compute_config)
            x = x.to(torch.float8_e4m3fn).float() if self.casts else x.float()
            groups = zip(x.split(expert_layout.diff().tolist()), self.values, strict=True)
            return (state.factor * torch.cat([rows @ weight.T for rows, weight in groups])).bfloat16()

    def prepare_kernels(config, compute_config, tuning_config, device):
        state.compiled.append([m for _, m, _ in json.loads(tuning_config)])

    modules = {
        "humming": {},
        "humming.layer": {"HummingLayer": Layer},
        "humming.tune": {"get_heuristics_config": lambda config, shape_m, **mode: mode},
        "humming.kernel.humming": {"HummingKernel": types.SimpleNamespace(prepare_kernels=prepare_kernels)},
    }
    install(modules, monkeypatch)
    assert humming_layers.why_absent() is None
    return state


@pytest.mark.parametrize(("factor", "refused"), [(1.0, set()), (1.015, {grouped.HUMMING}), (1.06, HUMMING)])
def test_humming_gets_our_bytes_and_is_held_to_its_own_bounds(factor, refused, humming):
    humming.factor = factor
    rows = run(experts)
    assert (having("refused", rows), having("absent", rows)) == (refused, set())
    assert humming.compiled == [[2, 10, 18]] * 6


def test_a_rotation_exceeds_l2_and_takes_the_experts_in_turn(monkeypatch):
    layer = mixtures.Experts(SMALL, MXFP4, CPU)
    index = torch.tensor([[4, 1], [1, 4]])
    nbytes = 2 * 3 * SMALL.hidden * SMALL.inner * 17 // 32
    monkeypatch.setattr(graphs, "copies_needed", lambda asked, device: {nbytes: 3}[asked])
    rotation = torch.stack(routings.rotation(layer, index))
    assert rotation.flatten().bincount().tolist() == [2] * 6
    assert torch.equal(rotation[:, 0], rotation[:, 1].flip(1))


def test_a_skewed_routing_has_half_of_its_rows_on_one_expert():
    sizes = routings.skewed(mixtures.Experts(SMALL, MXFP4, CPU), 100).flatten().bincount()
    assert (sizes.max(), sizes.sum(), sizes.count_nonzero()) == (100, 200, 6)


def test_the_floor_of_a_large_weight_is_a_copy_of_bounded_size(monkeypatch):
    monkeypatch.setattr(graphs, "LONG_COPY_BYTES", 3000)
    floor = graphs.memory_floor(1000, CPU).run
    assert (floor.count, 2 * floor().nbytes) == (3, 3000)


def without_a_limit(honest, layer, x, index, weights):
    layer.activation = dataclasses.replace(layer.activation, limit=None)
    return honest(layer, x, index, weights)


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda honest, *arguments: honest(*arguments), "timed"),
        (lambda honest, *arguments: honest(*arguments) * 1.015, "refused"),
        (lambda honest, layer, x, index, weights: honest(layer, x, index, weights.flip(1)), "refused"),
        (without_a_limit, "refused"),
    ],
    ids=["right", "too large", "weights swapped", "no limit"],
)
def test_only_a_right_layer_is_timed(spoil, status, monkeypatch):
    honest = BlockScaledExperts.forward
    monkeypatch.setattr(BlockScaledExperts, "forward", lambda *arguments: spoil(honest, *arguments))
    monkeypatch.setattr(mixtures, "TOKENS", (9,))
    expected = {expert_layer.OURS: status, triton_experts.NAME: "absent", peers.GROUPED_MM: "timed"}
    assert {row.contender: row.status for row in run(expert_layer)} == expected


def triton_kernels(factor):
    """Its modules, for a product that is `factor` times the right one. Rows stay in their tokens' order."""
    keywords = types.SimpleNamespace

    def routing(logits, top):
        largest, index = logits.topk(top)
        tokens = torch.arange(index.numel()) // top
        return keywords(owners=index.flatten(), gate_scal=largest.softmax(-1).flatten()), tokens, tokens

    def matmul_ogs(x, w, bias, routing_data, precision_config, gather_indx=None, **options):
        scales = precision_config.weight_scale.mT
        assert scales.shape[-1] % 4 == 0
        weights = decode(w.mT, scales[..., : x.shape[1] // 32])[routing_data.owners]
        y = factor * (weights @ (x if gather_indx is None else x[gather_indx]).float()[..., None])[..., 0]
        if gather_indx is not None:
            gate = options["fused_activation"]
            return gate.function(y, *gate.fn_args).bfloat16()
        y = (y * options["gammas"][:, None]).bfloat16().float()
        return y.view(-1, SMALL.top, SMALL.hidden).sum(1).bfloat16()

    def swiglu(pairs, alpha, limit):
        gate, up = pairs.unflatten(1, (-1, 2)).clamp(max=limit).unbind(2)
        return (up.clamp(min=-limit) + 1) * gate / (1 + (-alpha * gate).exp())

    modules = {
        "matmul_ogs": {
            "matmul_ogs": matmul_ogs,
            "PrecisionConfig": keywords,
            "FnSpecs": lambda name, function, fn_arg_names: function,
            "FusedActivation": lambda function, **options: keywords(function=function, **options),
        },
        "matmul_ogs_details.opt_flags": {"update_opt_flags_constraints": dict},
        "routing": {"routing": routing},
        "swiglu": {"swiglu_fn": swiglu},
        "tensor": {"FP4": None, "wrap_torch_tensor": lambda x, _: x, "convert_layout": lambda x, _: x},
        "tensor_details.layout": {
            f"make_default_matmul_mxfp4_{part}_layout": lambda *_: (None, {}) for part in ("w", "w_scale")
        },
    }
    return {f"triton_kernels.{name}": members for name, members in modules.items()}


@pytest.mark.parametrize(("factor", "refused"), [(1.0, set()), (1.01, {triton_experts.NAME})])
def test_triton_kernels_gets_our_bytes_and_is_checked(factor, refused, monkeypatch):
    install(triton_kernels(factor), monkeypatch)
    rows = run(expert_layer)
    assert (having("refused", rows), having("absent", rows)) == (refused, set())


@pytest.mark.parametrize("module", [experts, expert_layer])
def test_an_older_torch_has_no_grouped_mm(module, monkeypatch):
    monkeypatch.delattr(torch.nn.functional, "grouped_mm")
    monkeypatch.setattr(mixtures, "TOKENS", (1,))
    assert {row.status for row in run(module) if row.contender == peers.GROUPED_MM} == {"absent"}
