"""`python -m benchmarks.serving` needs a GPU. Its parts run here in tiny shapes."""

import dataclasses

import pytest

from benchmarks.serving import __main__ as command
from benchmarks.serving import engine as timed
from benchmarks.serving import weights
from benchmarks.shapes import named
from tests.support.serving import in_a_process


def _measured(engine, model, folder, quantization):
    from tests.support.serving import theirs

    theirs.install()
    timed.STEPS, timed.REPEATS, timed.PROMPT, timed.BATCHES = 8, 1, 130, (1, 2)
    options = {
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**22,
        "max_model_len": 256,
        "max_num_batched_tokens": 256,
    }
    timed.start(model, "nvfp4", str(folder), options | {"quantization": quantization})
    return timed.measure()


@pytest.mark.slow
@pytest.mark.parametrize("model", named(*weights.NAMES), ids=weights.NAMES)
def test_both_engines_get_the_same_weights(model, tmp_path, capsys):
    sizes = {"hidden": 128, "inner": 64, "heads": 2, "kv_heads": 2, "head_dim": 64}
    model = dataclasses.replace(model, experts=min(model.experts, 4), top=min(model.top, 2), **sizes)
    weights.write_config(model, "nvfp4", 0.001, tmp_path)
    ours = in_a_process(_measured, model, tmp_path, "gemm_amax")
    assert all(name.startswith("GemmAmax") for name in ours.methods)
    assert 0.5 < max(ours.log_probabilities) - min(ours.log_probabilities) < 10
    # vLLM's own method for gpt-oss has no stand-in.
    theirs = ours if model.family == "gpt_oss" else in_a_process(_measured, model, tmp_path, None)
    theirs, ours = (each._replace(milliseconds=[time] * 3) for each, time in ((theirs, 3), (ours, 2)))
    assert command.compare({model.name: {"theirs": theirs, "ours": ours}})
    assert "| Geometric mean | 1.50 | 1.50 | 1.50 |" in capsys.readouterr().out
    shifted = ours._replace(log_probabilities=ours.log_probabilities[::-1])
    assert not command.compare({model.name: {"theirs": theirs, "ours": shifted}})
