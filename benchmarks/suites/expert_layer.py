"""A whole layer of experts, from the router's logits to the combined output.

triton_kernels finds the top k as a part of sorting, so everyone's time includes top-k and its softmax, whose
result is bfloat16 for all, as in gpt-oss. Both shapes get its gate, the only one that triton_kernels has, and
no biases.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import graphs, mixtures, ours, peers, routings, triton_experts
from benchmarks.harness import Absent, Case, Contender, Suite
from benchmarks.mixtures import Experts
from benchmarks.operands import MXFP4
from benchmarks.oracle import Matrix
from benchmarks.projections import FEW_ROWS, FEW_ROWS_LAPS
from benchmarks.timing import brief_batch_time
from gemm_amax import Gated
from gemm_amax.nn import BlockScaledExperts

OURS = "BlockScaledExperts"
# Before its last rounding, a layer may round both products, the gate's result and the routing weights.
# Each costs a row about 0.4 · 2^-8, and they add up as squares.
SLACK = 2**-8
PRODUCT_SIZE = 3.0  # The first product's standard deviation: some of its values pass the gate's limit.

Layer = Callable[[Tensor, Tensor], Tensor]
"""From (T, H) tokens and their (T, E) logits."""


def _route(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    largest, index = logits.topk(top, sorted=False)
    return index, largest.softmax(-1)


def _block_scaled(experts: Experts) -> Layer:
    activation = Gated(alpha=mixtures.ALPHA, limit=mixtures.LIMIT, up_offset=1.0)
    layer = BlockScaledExperts(*map(ours.as_tensor, experts.weights), activation=activation)
    return lambda x, logits: layer(x, *_route(logits, experts.shape.top))


def _bfloat16(experts: Experts) -> Layer:
    """The same values, decoded beforehand, with unfused torch operations around the products."""
    top, numbers = experts.shape.top, torch.arange(experts.shape.experts, device=experts.device)

    def layer(x: Tensor, logits: Tensor) -> Tensor:
        index, weights = _route(logits, top)
        owners, order = index.flatten().sort()
        ends = torch.searchsorted(owners, numbers, right=True, out_int32=True)
        pairs = functional.grouped_mm(x[order // top], experts.gate_up.values.mT, offs=ends)
        inner = mixtures.gate(pairs.float()).bfloat16()
        outer = functional.grouped_mm(inner, experts.down.values.mT, offs=ends)
        by_token = torch.empty_like(outer).index_copy_(0, order, outer).view(len(x), top, -1)
        return torch.bmm(weights[:, None], by_token)[:, 0]

    return layer


def _logits(index: Tensor, experts: int) -> Tensor:
    """The chosen experts lead by at least 1, so every top-k finds the same ones."""
    logits = -torch.rand(len(index), experts, device=index.device)
    return logits.scatter(1, index, 1 + torch.rand_like(index, dtype=logits.dtype)).bfloat16()


def _expected(experts: Experts, x: Tensor, index: Tensor, logits: Tensor) -> Matrix:
    def expert(number: int, rows: Tensor) -> Tensor:
        gate_up, down = (weight.values[number].double() for weight in experts.weights)
        return mixtures.gate(rows @ gate_up.T) @ down.T

    return Matrix(mixtures.mix(expert, x.double(), index, logits.gather(1, index).double().softmax(-1)))


def _contenders(
    experts: Experts, layers: Mapping[str, Callable[[], Layer]], tokens: int
) -> list[Contender | Absent]:
    shape, device = experts.shape, experts.device
    x = (torch.randn(tokens, shape.hidden, device=device) * PRODUCT_SIZE / shape.hidden**0.5).bfloat16()
    rotation = routings.rotation(experts, routings.uniform(experts, tokens))
    logits = [_logits(index, shape.experts) for index in rotation]
    check = functools.partial(_expected(experts, x, rotation[-1], logits[-1]).check_c, slack=SLACK)
    absences = {triton_experts.NAME: triton_experts.why_absent(), peers.GROUPED_MM: peers.why_no_grouped_mm()}
    laps = FEW_ROWS_LAPS if tokens <= FEW_ROWS else 1

    def contender(name: str) -> Contender | Absent:
        if reason := absences.get(name):
            return Absent(name, reason)
        return Contender(
            name, graphs.replay(lambda each: layers[name]()(x, each), logits, device, laps), check
        )

    return [contender(name) for name in layers]


def cases(device: torch.device) -> Iterator[Case]:
    builders: dict[str, Callable[[Experts], Layer]] = {
        OURS: _block_scaled,
        triton_experts.NAME: triton_experts.Layer,
        peers.GROUPED_MM: _bfloat16,
    }
    for model, shape in mixtures.MODELS.items():
        experts = Experts(shape, MXFP4, device)
        # Building a layer waits for its first run, where a failure counts against that contender alone.
        layers = {name: functools.cache(functools.partial(each, experts)) for name, each in builders.items()}
        for tokens in mixtures.TOKENS:
            yield Case(f"{model}, T = {tokens}", _contenders(experts, layers, tokens))


SUITE = Suite(
    name="expert_layer",
    title=(
        "GPU time for a layer of MXFP4 experts on T tokens, from the router's logits through top-k to the "
        "combined output, from CUDA graphs over rotating routings"
    ),
    cases=cases,
    timer=brief_batch_time,
    baselines=(peers.GROUPED_MM, triton_experts.NAME),
    no_grad=True,
)
