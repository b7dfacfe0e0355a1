"""Whole layers from a bfloat16 input at every batch size, summed over a model's four projections."""

from collections.abc import Iterator

import torch

from benchmarks.harness import Case, Suite
from benchmarks.linears import Recipe
from benchmarks.operands import MXFP4, MXFP8, NVFP4
from benchmarks.peers import CUBLAS_BF16
from benchmarks.projections import Entry, Humming, Inputs, Projections
from benchmarks.suites import llama
from benchmarks.timing import brief_batch_time

MODELS = {  # N×K of QKV, output, gate and up, down
    "Llama-3-8B": llama.SHAPES,
    "Qwen2.5-7B": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
}
MS = {
    "Llama-3-8B": (1, 16, 64, 128, 256, 512, 1024, 2048, 4096),
    "Qwen2.5-7B": (100, 200, 300, 700, 1500, 3000),
}
CONTENDERS: dict[str, Entry] = {
    "exact MXFP8": Recipe(MXFP8),
    "exact MXFP4": Recipe(MXFP4),
    "exact NVFP4": Recipe(NVFP4),
    "fast MXFP8": Recipe(MXFP8, activations=MXFP8, precision="fast"),
    "fast MXFP4": Recipe(MXFP4, activations=MXFP8, precision="fast"),
    "humming MXFP8": Humming(MXFP8),
    "humming MXFP4": Humming(MXFP4),
    "humming NVFP4": Humming(NVFP4),
    "humming-FP8 MXFP4": Humming(MXFP4, fp8=True),
}


def cases(device: torch.device) -> Iterator[Case]:
    for model, shapes in MODELS.items():
        projections = Projections(shapes, MS[model], device)
        projections.compile_humming(CONTENDERS.values())
        for m in MS[model]:
            inputs = Inputs(projections, m)
            others = [inputs.contender(name, entry) for name, entry in CONTENDERS.items()]
            yield Case(model, [inputs.cublas_bf16(CUBLAS_BF16), *others], m)


SUITE = Suite(
    name="layers",
    title=(
        "GPU time for a model's four projections from a bfloat16 input, from CUDA graphs over rotating "
        'weights ("fast" quantizes the input to MXFP8)'
    ),
    cases=cases,
    timer=brief_batch_time,
    baselines=(CUBLAS_BF16,),
    no_grad=True,
    sweeps_every_contender=True,
)
