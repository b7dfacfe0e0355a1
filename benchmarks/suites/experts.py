"""The two grouped products of a mixture of experts, on rows that are already sorted."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import graphs, grouped, mixtures, peers, routings
from benchmarks.harness import Absent, Case, Contender, Suite
from benchmarks.mixtures import Experts
from benchmarks.operands import MXFP4, NVFP4
from benchmarks.timing import brief_batch_time

FORMATS = (MXFP4, NVFP4)
WITH_FP8 = (MXFP4,)  # NVFP4 does not go with MXFP8 activations.
OTHER_TOKENS = (128, 512)  # between those that the kernels were tuned for
SKEWED_TOKENS = (256, 4096)


def _contenders(weights: grouped.Weights, index: Tensor) -> list[Contender | Absent]:
    experts, rows = weights.experts, grouped.Rows(weights, index)
    in_fp8 = [rows.fast(), rows.humming(fp8=True)] if experts.format in WITH_FP8 else []
    floor = graphs.memory_floor(routings.bytes_in_use(experts, index), experts.device)
    return [rows.exact(), rows.humming(fp8=False), *in_fp8, rows.grouped_mm(), floor]


def _cases_of(name: str, experts: Experts) -> Iterator[Case]:
    uniform = sorted((*mixtures.TOKENS, *OTHER_TOKENS))
    weights = grouped.Weights(experts, (*uniform, *SKEWED_TOKENS))
    weights.compile_humming((False, True) if experts.format in WITH_FP8 else (False,))
    for tokens in uniform:
        yield Case(f"{name}, T = {tokens}", _contenders(weights, routings.uniform(experts, tokens)))
    for tokens in SKEWED_TOKENS:
        yield Case(f"{name}, T = {tokens}, skewed", _contenders(weights, routings.skewed(experts, tokens)))


def cases(device: torch.device) -> Iterator[Case]:
    for model, shape in mixtures.MODELS.items():
        for format in FORMATS:
            yield from _cases_of(f"{model}, {format.name}", Experts(shape, format, device))


SUITE = Suite(
    name="experts",
    title=(
        "GPU time for both grouped products on the sorted bfloat16 rows of T tokens, from CUDA graphs over "
        'rotating routings ("fast" quantizes the rows to MXFP8; "skewed" has half of them on one expert)'
    ),
    cases=cases,
    timer=brief_batch_time,
    baselines=(peers.GROUPED_MM, grouped.HUMMING, grouped.HUMMING_FP8, graphs.MEMORY_FLOOR),
    no_grad=True,
)
