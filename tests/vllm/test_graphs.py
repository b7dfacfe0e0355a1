"""On a GPU, vLLM's captured decoding steps give the log-probabilities of transformers."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from benchmarks.serving.__main__ import ENVIRONMENT
from tests.support.foreign import stored
from tests.support.models import TOKENS
from tests.support.serving import SAME_MODEL, distance

pytestmark = pytest.mark.gpu

STEPS = TOKENS.shape[1]
OPTIONS = {
    "quantization": "gemm_amax",
    "skip_tokenizer_init": True,
    "max_model_len": 32,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.01,
    # These start quickest.
    "attention_backend": "TRITON_ATTN",
    "kernel_config": {"enable_flashinfer_autotune": False},
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
}


def _decode(folder, new_weights):
    """The sequences, every token's log-probability at each place, and how often a graph was replayed."""
    os.environ |= ENVIRONMENT
    from vllm import LLM, SamplingParams

    llm, graph = LLM(str(folder), **OPTIONS), torch.cuda.CUDAGraph
    if new_weights:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stored(new_weights).items()})
    settings = SamplingParams(max_tokens=STEPS, temperature=0, logprobs=-1, ignore_eos=True, detokenize=False)
    prompts = [{"prompt_token_ids": row} for row in TOKENS[:, :1].tolist()]
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        outputs = llm.generate(prompts, settings, use_tqdm=False)
    tokens = [[*each.prompt_token_ids, *each.outputs[0].token_ids][:STEPS] for each in outputs]
    places = (each.outputs[0].logprobs for each in outputs)
    values = [[[place[token].logprob for token in sorted(place)] for place in row] for row in places]
    return tokens, values, replay.call_count


@pytest.mark.parametrize(
    ("name", "reloads"),
    [
        ("compressed nvfp4 experts", False),
        ("compressed nvfp4 experts", True),
        ("modelopt mixed experts", False),
        ("fp8 block experts", False),
        ("gpt-oss", False),
        ("own experts", False),
    ],
)
def test_captured_steps(name, reloads, checkpoint, hf):
    last = checkpoint(name, 1) if reloads else checkpoint(name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tokens, values, replays = pool.submit(_decode, checkpoint(name), last if reloads else None).result()
    assert replays >= STEPS - 1
    assert distance(values, hf.from_pretrained(last), torch.tensor(tokens)) < SAME_MODEL
