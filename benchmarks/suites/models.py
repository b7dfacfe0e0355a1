"""transformers' own blocks after `quantize_model`: with attention, norms, routers and the host's work."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.contenders import decoders
from benchmarks.contenders.compiling import compile_apart
from benchmarks.contenders.operands import MXFP8
from benchmarks.contenders.products import BFLOAT16, Recipe
from benchmarks.harness import graphs
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite, Trial
from benchmarks.harness.timing import Batch, temporary_bytes, wall_time
from benchmarks.shapes import Model, named
from gemm_amax.nn import quantize_model

MODELS = named("Llama-3-8B", "gpt-oss-20b", "Qwen3-0.6B", "Qwen3-30B-A3B")
DECODING, PREFILL = Recipe(decoders.FORMAT), Recipe(decoders.FORMAT, MXFP8, "fast")
PROMPT = (2048,)


def _trial(
    model: Model, tokens: int, device: torch.device, recipe: Recipe | None, graph: bool, compiled: bool
) -> Trial:
    decoder = decoders.shallow_copy(decoders.dense(model, device))
    if recipe:
        quantize_model(decoder, recipe.weights.key, **recipe.options)
    elif model.experts and tokens == 1:
        decoder.set_experts_implementation("batched_mm")  # as `generate` does
    for block in decoder.layers:
        block.self_attn.layer_idx = 0  # Each has a cache of its own, so all can share their compiled code.
    work = decoders.Pass(model, tokens, device)
    check = work.check(recipe.activations if recipe else None)
    run = partial(
        work.through, decoder.layers, compile_apart(decoders.run_block) if compiled else decoders.run_block
    )

    def memory() -> int:
        # A layer's `state_dict` has its stored bytes, however it holds them.
        return sum(part.nbytes for part in decoder.layers.state_dict().values()) + temporary_bytes(
            run, device
        )

    return Trial(Batch(graphs.captured(run, device) if graph else run, len(decoder.layers)), check, memory)


def _contenders(
    model: Model, tokens: int, device: torch.device, graph: bool = False, compiled: bool = False
) -> Iterator[Contender]:
    recipe = DECODING if tokens == 1 else PREFILL
    trial = partial(_trial, model, tokens, device, graph=graph, compiled=compiled)
    yield Contender(recipe.name, partial(trial, recipe), (BFLOAT16,))
    yield Contender(BFLOAT16, partial(trial, None), source=TORCH)


_compiled = partial(Kind, models=MODELS, compiles=True, optional=True)
SUITE = Suite(
    "models",
    "Time for one of a decoder's blocks. Memory is their weights and the most that a pass allocates.",
    seconds=55,
    kinds=[
        Kind("A token, from a graph", partial(_contenders, graph=True), MODELS, (1,)),
        Kind("A token, eager", _contenders, MODELS, (1,), wall_time),
        Kind("A prompt of 2048, eager", _contenders, MODELS, PROMPT, wall_time),
        _compiled(
            "A token, compiled, from a graph", partial(_contenders, graph=True, compiled=True), sizes=(1,)
        ),
        _compiled(
            "A prompt of 2048, compiled", partial(_contenders, compiled=True), sizes=PROMPT, clock=wall_time
        ),
    ],
)
