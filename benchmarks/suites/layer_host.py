"""What a warm, eager layer costs the CPU while a model decodes."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks import linears
from benchmarks.harness import Case, Contender, Suite
from benchmarks.linears import Recipe
from benchmarks.operands import FORMATS, MXFP4, MXFP8, NVFP4, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import host_time

N = K = 4096
RECIPES = (Recipe(NVFP4), Recipe(MXFP4), Recipe(MXFP8), Recipe(MXFP8, MXFP8), Recipe(NVFP4, NVFP4))


def _contender(name: str, layer: nn.Module, x: Tensor, product: Product) -> Contender:
    return Contender(name, lambda: layer(x), lambda y: product.check_c(y.squeeze(0)))


def cases(device: torch.device) -> Iterator[Case]:
    x = torch.randn(1, 1, K, dtype=torch.bfloat16, device=device)
    dense = torch.randn(N, K, dtype=torch.bfloat16, device=device)
    weights = {format: random_operand(N, K, format, device) for format in FORMATS}
    as_large_as_the_sums = K**0.5 * torch.randn(N, dtype=torch.bfloat16, device=device)
    for name, bias in (("no bias", None), ("bias", as_large_as_the_sums)):
        contenders = [_contender(linears.DENSE, linears.dense(dense, bias), x, Product(x[0], dense, bias))]
        for recipe in RECIPES:
            weight = weights[recipe.weights]
            product = Product(linears.rounded(x[0], recipe.activations), weight.values, bias)
            contenders.append(_contender(recipe.name, recipe.layer(weight, bias), x, product))
        yield Case(f"{N}×{K}, {name}", contenders)


SUITE = Suite(
    name="layer_host",
    title="Host time for an eager layer on one token (activations × weights)",
    cases=cases,
    timer=host_time,
    baselines=(linears.DENSE,),
    no_grad=True,
)
