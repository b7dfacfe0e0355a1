"""The settings reach the layers, and what cannot be served is refused by name at start-up."""

import importlib.metadata
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from gemm_amax import to_blocked
from gemm_amax._api import experts, linear
from tests.support.foreign import reconfigure, rewrite, without
from tests.support.serving import in_a_process, serve

QUANTIZED, DENSE = "compressed nvfp4 experts", "dense llama"
INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}


def _calls(engine, folder, settings, environment):
    """The options with which our products are called."""
    os.environ.update(environment)
    engine.allow_batch_invariance()
    llm, seen = engine.start(folder, settings), set()

    def watch(call, options):
        run = call.run
        call.run = lambda *arguments: seen.add((call.__name__, *options(arguments))) or run(*arguments)

    watch(linear.Linear, lambda arguments: arguments[-2:])
    watch(experts.Experts, lambda arguments: (arguments[-1].activations, arguments[-1].precision))
    engine.log_probabilities(llm)
    return seen, engine.lines


@pytest.mark.parametrize(
    ("settings", "environment", "precision"),
    [({}, {}, "exact"), ({"precision": "fast"}, {}, "fast"), ({}, INVARIANT, "invariant")],
)
def test_precision(settings, environment, precision, checkpoint):
    """The checkpoint asks for NVFP4 and FP8 activations, which only the user may."""
    seen, _ = in_a_process(_calls, checkpoint(QUANTIZED), settings, environment)
    assert seen == {("Linear", None, precision), ("Experts", None, precision)}


def test_fast_products_are_not_batch_invariant(checkpoint):
    with pytest.raises(ValueError, match=r'VLLM_BATCH_INVARIANT: .* got "fast"'):
        in_a_process(_calls, checkpoint(QUANTIZED), {"precision": "fast"}, INVARIANT)


def test_activations_are_quantized_where_they_go_with_the_weights(checkpoint):
    seen, lines = in_a_process(_calls, checkpoint(QUANTIZED), {"activations": "nvfp4"}, {})
    assert seen == {("Linear", None, "exact"), ("Experts", "nvfp4", "exact")}
    assert lines == [
        "Layers with mxfp8 weights take their input as it is: nvfp4 activations do not go with those."
    ]


@pytest.mark.parametrize(
    ("name", "settings", "options", "message"),
    [
        (DENSE, {}, {}, "dense. Choose a format"),
        (DENSE, {"format": "int4"}, {}, r"gemm_amax\.format: expected one of .*got 'int4'"),
        (DENSE, {"format": "nvfp4", "activations": "mxfp8"}, {}, r"gemm_amax\.activations: .*got 'mxfp8'"),
        (DENSE, {"format": "nvfp4", "ignore": "lm_head"}, {}, r"gemm_amax\.ignore: expected a list"),
        (QUANTIZED, {"format": "nvfp4"}, {}, "for a dense checkpoint"),
        (QUANTIZED, {"precison": "fast"}, {}, "got 'precison'"),
        (QUANTIZED, {}, {"quantization_config": {"moe": {"activation": "mxfp8"}}}, "--quantization-config"),
        ("own experts", {}, {"moe_backend": "marlin"}, r"experts: we cannot serve it"),
    ],
)
def test_bad_settings(name, settings, options, message, checkpoint):
    with pytest.raises(ValueError, match=message):
        serve(checkpoint(name), settings, **options)


def _negated(tensors):
    return tensors | {name: -each for name, each in tensors.items() if "up_proj.weight_global" in name}


def _one_dense(tensors):
    return tensors | {"model.layers.0.self_attn.k_proj.weight": torch.zeros(128, 128, dtype=torch.bfloat16)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: without(tensors, r"k_proj\.weight_scale"), r"qkv_proj\.weight_scale .* got nan"),
        (lambda tensors: without(tensors, r"experts\.2\.down"), r"experts\.w2_weight_scale .* got nan"),
        (_negated, r"w13_weight_global_scale .*expected a finite, positive scale"),
        (_one_dense, r"qkv_proj: expected tensors of torch.float8_e4m3fn, .* got torch.bfloat16"),
    ],
    ids=["no scale", "no expert", "negative", "dense"],
)
def test_bad_tensors(change, message, checkpoint, tmp_path):
    rewrite(folder := shutil.copytree(checkpoint(QUANTIZED), tmp_path / "model"), change)
    with pytest.raises(ValueError, match=message):
        serve(folder)


def test_swizzled_scales(checkpoint, tmp_path):
    def swizzled(tensors):
        scales = {name: each for name, each in tensors.items() if name.endswith("weight_scale")}
        return tensors | {
            name: to_blocked(each)[: each.numel()].view(each.shape) for name, each in scales.items()
        }

    rewrite(folder := shutil.copytree(checkpoint("modelopt nvfp4"), tmp_path / "model"), swizzled)
    with pytest.raises(ValueError, match="export without enable_swizzle_layout"):
        serve(folder)


def test_another_convention(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(DENSE), tmp_path / "model")
    reconfigure(folder, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    with pytest.raises(ValueError, match=r"this one is for vLLM's '\w*awq'"):
        serve(folder)


def _modules_after_registering(engine):
    importlib.import_module("vllm.plugins").load_general_plugins()
    from gemm_amax.vllm._entry import TESTED

    return str(TESTED), [name for name in sys.modules if name.startswith("gemm_amax.vllm.")]


def test_registering_imports_no_layers_and_the_extra_has_the_tested_range():
    tested, modules = in_a_process(_modules_after_registering)
    assert modules == ["gemm_amax.vllm._entry"]
    assert [str(each.specifier) for each in requirements("gemm-amax", "vllm") if each.name == "vllm"] == [
        tested
    ]


def requirements(package, extra=""):
    listed = map(Requirement, importlib.metadata.requires(package))
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def test_we_admit_every_version_that_vllm_pins():
    pins = {
        each.name: spec.version
        for each in requirements("vllm")
        for spec in each.specifier
        if spec.operator == "=="
    }
    shared = [each for each in requirements("gemm-amax", "hf") if each.name in pins]
    assert {"torch", "nvidia-cutlass-dsl", "apache-tvm-ffi"} <= {each.name for each in shared}
    assert [each for each in shared if pins[each.name] not in each.specifier] == []


def _half_of_a_layer(engine):
    from gemm_amax.vllm import _linear, _schemes, _settings

    method = _linear.GemmAmaxLinear(_schemes.PACKED_MXFP4, _settings.Settings())
    method.create_weights(
        SimpleNamespace(prefix="o_proj"), 48, [64], 96, 64, torch.bfloat16, weight_loader=None
    )


def test_ranks_that_would_split_a_block():
    with pytest.raises(
        ValueError, match="o_proj: a rank's 48 of its 96 inputs end inside one of mxfp4's blocks"
    ):
        in_a_process(_half_of_a_layer)
