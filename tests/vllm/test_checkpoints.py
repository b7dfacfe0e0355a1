"""In vLLM's engine, a checkpoint gives the log-probabilities that it gives in transformers."""

import pytest

from gemm_amax.nn import quantize_model
from tests.support.serving import SAME_MODEL, assert_serves, distance, in_a_process, serve
from tests.support.serving.checkpoints import CHECKPOINTS

TWO_RANKS = {"tensor_parallel_size": 2}
EXPERTS_APART = TWO_RANKS | {"enable_expert_parallel": True}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if not name.startswith("dense")])
def test_one_rank(name, checkpoint, hf):
    served = serve(checkpoint(name))
    assert_serves(served, hf.from_pretrained(checkpoint(name)))
    assert served.lines == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("compressed nvfp4", TWO_RANKS),
        ("compressed nvfp4 experts", TWO_RANKS),
        ("modelopt mixed experts", EXPERTS_APART),
        ("fp8 block experts", TWO_RANKS),
        ("gpt-oss", TWO_RANKS),
        ("own gpt-oss", TWO_RANKS),
        ("own experts", EXPERTS_APART),
        slow("gpt-oss", EXPERTS_APART),
        slow("compressed fp8 experts", TWO_RANKS),
        slow("compressed deepseek", EXPERTS_APART),
        slow("saved mixed experts", TWO_RANKS),
        slow("own fp8 block", TWO_RANKS),
        slow("compressed fp8 block", TWO_RANKS),
        slow("own experts", TWO_RANKS),
    ],
)
def test_two_ranks(name, options, checkpoint, hf):
    assert_serves(serve(checkpoint(name), **options), hf.from_pretrained(checkpoint(name)))


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [("dense llama", "nvfp4", {}), ("dense experts", "nvfp4", {}), ("dense experts", "mxfp4", TWO_RANKS)],
)
def test_a_dense_checkpoint_is_quantized_as_it_loads(name, format, options, checkpoint):
    from transformers import AutoModelForCausalLM

    served = serve(checkpoint(name), {"format": format, "ignore": ["re:.*o_proj"]}, **options)
    model = AutoModelForCausalLM.from_pretrained(checkpoint(name))
    assert_serves(served, quantize_model(model, format, filter_fn=lambda _, name: "o_proj" not in name))


def _by_their_methods(engine, folder, **options):
    from tests.support.serving import theirs

    theirs.install()
    llm = engine.start(folder, **options)
    return engine.log_probabilities(llm), engine.methods(engine.model_of(llm)), engine.lines


@pytest.mark.parametrize("name", ["saved nvfp4", "saved mixed experts"])
def test_vllm_itself_reads_what_we_save(name, checkpoint, hf):
    values, methods, lines = in_a_process(_by_their_methods, checkpoint(name), quantization=None)
    assert distance(values, hf.from_pretrained(checkpoint(name))) < SAME_MODEL
    assert methods["o_proj"] == "CompressedTensorsLinearMethod"
    assert not lines
    assert not any("GemmAmax" in method for method in methods.values())


def test_experts_that_we_cannot_serve_go_to_vllm_with_one_line(checkpoint, hf):
    folder = checkpoint("saved mixed experts")
    values, methods, lines = in_a_process(_by_their_methods, folder, moe_backend="marlin")
    assert distance(values, hf.from_pretrained(folder)) < SAME_MODEL
    assert (methods["o_proj"], methods["routed_experts"]) == (
        "GemmAmaxLinear",
        "CompressedTensorsW4A4Nvfp4MoEMethod",
    )
    assert lines == [
        "gemm_amax leaves model.layers.*.mlp.experts to vLLM's own method: --moe-backend is marlin."
    ]
