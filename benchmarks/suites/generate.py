"""transformers' own Llama, generating eagerly: the speed that a user sees first."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import generating, logits
from benchmarks.harness import Absent, Case, Contender, Suite
from benchmarks.suites.model import BFLOAT16, NORM_EPSILON, ROPE_BASE, SHAPE, Shape
from benchmarks.timing import Batch, wall_time
from benchmarks.twins import Twin
from gemm_amax.nn import quantize_model

FORMATS = ("nvfp4",)
BATCHES = (1, 32)
PROMPT_TOKENS = 8
NEW_TOKENS = 16


def llama_config(shape: Shape) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        rms_norm_eps=NORM_EPSILON,
        rope_theta=ROPE_BASE,
        initializer_range=shape.width**-0.5,
        eos_token_id=None,  # No sequence ends early.
    )


def _random_llama(device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    with device:
        return AutoModelForCausalLM.from_config(llama_config(SHAPE), dtype=torch.bfloat16).eval()


def _contender(name: str, model: Any, dense: nn.Module, prompts: Tensor) -> Contender:
    run = functools.partial(generating.greedily, model, prompts, NEW_TOKENS)
    check = functools.partial(generating.check, Twin(model, dense), prompts, NEW_TOKENS)
    return Contender(name, Batch(run, NEW_TOKENS), check)


def cases(device: torch.device) -> Iterator[Case]:
    formats = {f"{format} weights": format for format in FORMATS}
    try:
        dense = _random_llama(device)
    except ImportError as error:
        yield Case("every batch", [Absent(name, str(error)) for name in (BFLOAT16, *formats)])
        return
    models = {BFLOAT16: dense}
    models |= {
        name: quantize_model(logits.shallow_copy(dense), format, quantize_head=True)
        for name, format in formats.items()
    }
    for batch in BATCHES:
        prompts = torch.randint(SHAPE.vocabulary, (batch, PROMPT_TOKENS), device=device)
        contenders = [_contender(name, model, dense, prompts) for name, model in models.items()]
        yield Case(f"batch {batch}", contenders)


SUITE = Suite(
    name="generate",
    title=(
        "Wall time for each new token of a batch, in eager generate of transformers' Llama-3-8B "
        f"({NEW_TOKENS} tokens after a prompt of {PROMPT_TOKENS})"
    ),
    cases=cases,
    timer=functools.partial(wall_time, rotations=10),
    baselines=(BFLOAT16,),
    no_grad=True,
)
