"""One token through a whole decoder at batch 1, where reading the weights is most of the time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import graphs, logits
from benchmarks.harness import Case, Contender, Suite
from benchmarks.timing import batch_time
from gemm_amax.nn import quantize_model

BFLOAT16 = "bfloat16"
FORMATS = ("mxfp4", "nvfp4", "mxfp8")
ROPE_BASE = 500_000
NORM_EPSILON = 1e-5

Multiply = Callable[[nn.Module, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    vocabulary: int
    context: int

    @property
    def width(self) -> int:
        return self.heads * self.head_size


SHAPE = Shape(layers=32, heads=32, kv_heads=8, head_size=128, hidden=14336, vocabulary=128256, context=1024)


def _linear(inputs: int, outputs: int, device: torch.device) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    weight = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=device).normal_(std=inputs**-0.5)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain.to(x.dtype), NORM_EPSILON)


class Block(nn.Module):
    """Q, K and V are one product, and so are the gate and up projections, as in inference servers."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__()
        self.shape = shape
        self.gains = nn.Buffer(torch.ones(2, shape.width, dtype=torch.bfloat16, device=device))
        self.qkv = _linear(shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size, device)
        self.out = _linear(shape.width, shape.width, device)
        self.gate_up = _linear(shape.width, 2 * shape.hidden, device)
        self.down = _linear(shape.hidden, shape.width, device)

    def forward(
        self, x: Tensor, cache: Tensor, position: Tensor, tables: tuple[Tensor, ...], multiply: Multiply
    ) -> Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        (keys, values), (cos, sin, mask) = cache, tables
        qk, v = multiply(self.qkv, _norm(x, self.gains[0])).view(-1, 1, size).split(heads + kv_heads)
        q, k = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).split(heads)
        keys.index_copy_(1, position, k)
        values.index_copy_(1, position, v)
        scores = torch.baddbmm(mask, q.view(kv_heads, -1, size), keys.mT, alpha=size**-0.5)
        x = x + multiply(self.out, (scores.softmax(-1) @ values).view(1, -1))
        gate, up = multiply(self.gate_up, _norm(x, self.gains[1])).chunk(2, -1)
        return x + multiply(self.down, functional.silu(gate) * up)


class Decoder(nn.Module):
    """Llama's architecture, with random weights. It computes in the dtype of the cache that it is given."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__()
        self.embedding = nn.Buffer(
            torch.randn(shape.vocabulary, shape.width, dtype=torch.bfloat16, device=device)
        )
        self.blocks = nn.ModuleList(Block(shape, device) for _ in range(shape.layers))
        self.gain = nn.Buffer(torch.ones(shape.width, dtype=torch.bfloat16, device=device))
        self.head = _linear(shape.width, shape.vocabulary, device)
        self.places = nn.Buffer(torch.arange(shape.context, device=device))
        frequencies = ROPE_BASE ** -(torch.arange(0, shape.head_size, 2, device=device) / shape.head_size)
        # The first half of a head turns the other way, which is the sign in the rotation's matrix.
        self.angles = nn.Buffer(self.places[:, None] * torch.cat([-frequencies, frequencies]))

    def forward(
        self, token: Tensor, position: Tensor, cache: Tensor, multiply: Multiply = nn.Module.__call__
    ) -> Tensor:
        angles = self.angles[position]
        mask = torch.where(self.places > position, -torch.inf, 0.0)
        tables = tuple(table.to(cache.dtype) for table in (angles.cos(), angles.sin(), mask))
        x = self.embedding[token].to(cache.dtype)
        for block, block_cache in zip(self.blocks, cache, strict=True):
            x = block(x, block_cache, position, tables, multiply)
        return multiply(self.head, _norm(x, self.gain))


def _contender(name: str, decoder: Decoder, token: Tensor, position: Tensor, cache: Tensor) -> Contender:
    reference = logits.Reference(
        decoder(token, position, cache.float(), logits.by_dequantizing),
        decoder(token, position, cache, logits.by_dequantizing),
    )
    run = graphs.replay(lambda model: model(token, position, cache), [decoder], token.device)
    return Contender(name, run, reference.check)


def cases(device: torch.device) -> Iterator[Case]:
    dense = Decoder(SHAPE, device)
    cache_shape = (SHAPE.layers, 2, SHAPE.kv_heads, SHAPE.context, SHAPE.head_size)
    cache = torch.randn(cache_shape, dtype=torch.bfloat16, device=device)
    token = torch.randint(SHAPE.vocabulary, (1,), device=device)
    position = torch.tensor([SHAPE.context - 1], device=device)
    contenders = [_contender(BFLOAT16, dense, token, position, cache)]
    for format in FORMATS:
        decoder = logits.shallow_copy(dense)
        quantize_model(decoder, format)
        contenders.append(_contender(f"{format} weights", decoder, token, position, cache))
    yield Case(f"{SHAPE.layers} layers, context {SHAPE.context}", contenders)


SUITE = Suite(
    name="model",
    title="GPU time for one token of a Llama-3-8B-shaped decoder, from a CUDA graph",
    cases=cases,
    timer=batch_time,
    baselines=(BFLOAT16,),
)
