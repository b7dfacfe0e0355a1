"""What runs in an engine's process: `start`, and then `measure`."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.serving.weights import Weights
from benchmarks.shapes import Model

BATCHES, CONTEXT, STEPS, PROMPT, REPEATS = (1, 32), 32, 64, 2048, 3
CASES = (*(f"A step, batch {batch}" for batch in BATCHES), f"Prefill of {PROMPT}")
_COMPARED = 128  # tokens
OPTIONS = {
    "skip_tokenizer_init": True,
    "load_format": "random",
    "max_model_len": PROMPT + 1,
    "max_num_batched_tokens": 2 * PROMPT,
    "max_num_seqs": max(BATCHES),
    "enable_prefix_caching": False,
    # The engines share one GPU.
    "kv_cache_memory_bytes": 2**30,
    "gpu_memory_utilization": 0.05,
}

_llm: Any = None


class Measured(NamedTuple):
    milliseconds: list[float]  # for each of CASES
    log_probabilities: list[float]  # of a prompt's tokens
    methods: list[str]


def start(model: Model, format: str, folder: str, options: dict[str, Any]) -> None:
    from vllm import LLM
    from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

    @register_model_loader("random")
    class Random(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            """There are no files."""

        def load_weights(self, module: Any, model_config: Any) -> None:
            device = next(module.parameters()).device
            module.load_weights(iter(Weights(model, format, model_config.hf_config, device)))

    global _llm
    _llm = LLM(folder, **OPTIONS | options)
    for batch in BATCHES:  # whatever still compiles does so now
        _generate(batch, CONTEXT, 4)
    _generate(1, PROMPT, 1)


def _generate(batch: int, length: int, tokens: int, **settings: Any) -> Any:
    from vllm import SamplingParams

    vocabulary = _llm.model_config.get_vocab_size()
    prompts = torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(0))
    settings = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "detokenize": False} | settings
    requests = [{"prompt_token_ids": row} for row in prompts.tolist()]
    return _llm.generate(requests, SamplingParams(**settings), use_tqdm=False)


def _milliseconds(run: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return 1e3 * (time.perf_counter() - start)

    return statistics.median(once() for _ in range(REPEATS))


def _step(batch: int) -> float:
    """The difference of two lengths leaves out the prompts."""
    long = _milliseconds(lambda: _generate(batch, CONTEXT, 1 + STEPS))
    return (long - _milliseconds(lambda: _generate(batch, CONTEXT, 1))) / STEPS


def measure() -> Measured:
    times = [*map(_step, BATCHES), _milliseconds(lambda: _generate(1, PROMPT, 1))]
    outputs = _generate(1, _COMPARED, 1, prompt_logprobs=0)[0]
    places = zip(outputs.prompt_logprobs[1:], outputs.prompt_token_ids[1:], strict=True)
    values = [place[token].logprob for place, token in places]
    (methods,) = _llm.apply_model(_methods)
    return Measured(times, values, methods)


def _methods(module: Any) -> list[str]:
    names = {type(getattr(layer, "quant_method", None)).__name__ for layer in module.modules()}
    return sorted(
        name for name in names if not name.startswith(("None", "Unquantized")) and "KVCache" not in name
    )
