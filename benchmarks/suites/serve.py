"""Whole models of transformers', quantized beside bfloat16: decoding and prefill, compiled and eager.

The bfloat16 gpt-oss-20b is 42 GB and a quantized copy 12, so only one model and one copy exist at a time.
"""

import functools
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from benchmarks import compiled_models, generating, logits, memory, random_models
from benchmarks.harness import Absent, Case, Contender, Suite
from benchmarks.linears import Recipe
from benchmarks.operands import MXFP4, MXFP8
from benchmarks.suites.model import BFLOAT16
from benchmarks.timing import Batch, wall_time
from benchmarks.twins import Twin
from gemm_amax.nn import quantize_model

MODELS: dict[str, dict[str, Any]] = {  # where they differ from their configs' defaults
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
DECODING, PREFILL = Recipe(MXFP4), Recipe(MXFP4, activations=MXFP8, precision="fast")
NEW_TOKENS = 32
PREFILL_TOKENS = 2048
CHECKED_PLACES = 16


def _quantized(dense: Any, recipe: Recipe) -> Any:
    return quantize_model(
        logits.shallow_copy(dense), recipe.weights.name.lower(), quantize_head=True, **recipe.options
    )


def _decoder(name: str, model: Any, twin: Twin, prompt: Tensor, compiled: bool) -> Contender:
    check = functools.partial(generating.check, twin, prompt, NEW_TOKENS)
    if compiled:
        return Contender(name, Batch(compiled_models.Decoding(model, prompt, NEW_TOKENS), NEW_TOKENS), check)
    options = {"cache_implementation": "static", "disable_compile": True}
    run = functools.partial(generating.greedily, model, prompt, NEW_TOKENS, **options)
    return Contender(
        name, Batch(run, NEW_TOKENS), check, lambda: memory.peak_bytes(model, run, prompt.device)
    )


def _prefiller(name: str, model: Any, twin: Twin, prompt: Tensor, compiled: bool) -> Contender:
    # Closer together at the start, where attention has few values to average and so has its largest share.
    places = (torch.linspace(0, 1, CHECKED_PLACES) ** 3 * (PREFILL_TOKENS - 1)).long().to(prompt.device)
    reference = functools.cache(lambda: twin.reference(prompt, places))
    forward = compiled_models.with_compiled_layers(model) if compiled else model

    def run() -> Tensor:
        return forward(prompt, use_cache=False, logits_to_keep=places).logits

    return Contender(
        name,
        run,
        lambda found: reference().check(found),
        lambda: memory.peak_bytes(model, run, prompt.device),
    )


def _phase(title: str, dense: Any, is_prefill: bool) -> Iterator[Case]:
    recipe, make, length = (PREFILL, _prefiller, PREFILL_TOKENS) if is_prefill else (DECODING, _decoder, 1)
    prompt = torch.randint(dense.config.vocab_size, (1, length), device=dense.device)
    model = _quantized(dense, recipe)
    entries = [
        (BFLOAT16, dense, Twin(dense, dense)),
        (recipe.name, model, Twin(model, dense, recipe.activations)),
    ]
    for mode, compiled in (("compiled", True), ("eager", False)):
        yield Case(f"{title}, {mode}", [make(*entry, prompt, compiled) for entry in entries])


def _cases_of(name: str, options: Mapping[str, Any], device: torch.device) -> Iterator[Case]:
    try:
        dense = random_models.build(options, device)
    except ImportError as error:
        yield Case(name, [Absent(each, str(error)) for each in (BFLOAT16, DECODING.name, PREFILL.name)])
        return
    yield from _phase(f"{name}, decoding", dense, is_prefill=False)
    gc.collect()  # A compiled copy refers to itself, so nothing else would free its tensors in time.
    yield from _phase(f"{name}, prefill", dense, is_prefill=True)


def cases(device: torch.device) -> Iterator[Case]:
    for name, options in MODELS.items():
        gc.collect()
        yield from _cases_of(name, options, device)


SUITE = Suite(
    name="serve",
    title=(
        "Wall time in transformers' models (activations × weights): for each new token of generate at batch "
        f'1 with a static cache, and for a prefill of {PREFILL_TOKENS} tokens with precision="fast"'
    ),
    cases=cases,
    timer=functools.partial(wall_time, rotations=3),
    baselines=(BFLOAT16,),
    no_grad=True,
)
