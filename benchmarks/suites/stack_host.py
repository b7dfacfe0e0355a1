"""What a stack of layers costs the CPU under torch.compile, with no CUDA graph.

Each weight is a permutation with random signs. Every format holds that exactly and no sum rounds, so the last
layer's output can be held to a single product's tolerance. Host time does not depend on the values.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from benchmarks import linears
from benchmarks.compiling import compile_apart
from benchmarks.harness import Case, Contender, Suite
from benchmarks.linears import Recipe
from benchmarks.operands import MXFP8, NVFP4
from benchmarks.oracle import Product
from benchmarks.timing import host_time
from gemm_amax.nn import BlockScaledLinear

LAYERS = 32
WIDTH = 1024
RECIPES = (Recipe(NVFP4), Recipe(MXFP8, MXFP8))
CALLS_PER_TURN = 4  # At up to four launches a layer, that is half of the queue's thousand or so.


def _signed_permutation(device: torch.device) -> Tensor:
    signs = torch.randint(2, (WIDTH,), device=device) * 2.0 - 1
    return signs.diag()[torch.randperm(WIDTH, device=device)]


def _forward(stack: nn.Module, x: Tensor) -> Tensor:
    return stack(x)


def _contender(name: str, layers: Sequence[nn.Module], x: Tensor, product: Product) -> Contender:
    run = functools.partial(compile_apart(_forward), nn.Sequential(*layers), x)
    return Contender(name, run, product.check_c)


def cases(device: torch.device) -> Iterator[Case]:
    x = torch.randn(1, WIDTH, dtype=torch.bfloat16, device=device)
    weights = [_signed_permutation(device) for _ in range(LAYERS)]
    whole = functools.reduce(torch.mm, reversed(weights))
    dense = [linears.dense(weight.bfloat16()) for weight in weights]
    contenders = [_contender(linears.DENSE, dense, x, Product(x, whole))]
    for recipe in RECIPES:
        format = recipe.weights.name.lower()
        layers = [BlockScaledLinear.from_linear(each, format, **recipe.options) for each in dense]
        product = Product(linears.rounded(x, recipe.activations), whole)
        contenders.append(_contender(recipe.name, layers, x, product))
    yield Case(f"{LAYERS} layers of {WIDTH}×{WIDTH}", contenders)


SUITE = Suite(
    name="stack_host",
    title="Host time for a compiled stack of layers on one token (activations × weights)",
    cases=cases,
    timer=functools.partial(host_time, calls_per_turn=CALLS_PER_TURN),
    baselines=(linears.DENSE,),
    no_grad=True,
)
