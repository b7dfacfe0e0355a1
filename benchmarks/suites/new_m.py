"""What a layer costs the CPU at a row count that it has not met, as with each new prompt."""

import functools
import itertools
import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks import linears
from benchmarks.harness import CHECKED_CALLS, Case, Contender, Suite
from benchmarks.linears import Recipe
from benchmarks.operands import MXFP8, NVFP4, Format, random_operand
from benchmarks.oracle import Product
from benchmarks.timing import host_time

N = K = 1024  # Small enough that the GPU keeps up at every M.
LARGEST_M = 4097
RECIPES = (Recipe(NVFP4), Recipe(MXFP8, MXFP8))
CALLS_PER_TURN = 10
ROTATIONS = 10


def _warming_ms() -> list[int]:
    """These load the kernels for every size. The largest is first, to leave the allocator room for any."""
    return [LARGEST_M, *(2**power + 1 for power in range(1, (LARGEST_M - 2).bit_length())), 1]


@functools.cache
def _unused_ms(n: int, k: int) -> Iterator[int]:
    """One supply for each shape of weight, so that no M comes twice in a process."""
    ms = sorted(set(range(1, LARGEST_M)) - set(_warming_ms()))
    random.Random(0).shuffle(ms)
    return iter(ms)


def _new_inputs(tokens: Tensor) -> list[Tensor]:
    """One for each call that a contender gets."""
    turns = ROTATIONS * (1 + len(RECIPES))
    calls = CHECKED_CALLS + turns * CALLS_PER_TURN
    inputs = [tokens[:m] for m in itertools.islice(_unused_ms(N, K), calls)]
    if len(inputs) < calls:
        raise RuntimeError(f"this process has used up the row counts below {LARGEST_M}")
    return inputs


def _contender(
    name: str, layer: nn.Module, weight: Tensor, activations: Format | None, tokens: Tensor
) -> Contender:
    inputs = iter(_new_inputs(tokens))

    def run() -> tuple[Tensor, Tensor]:
        x = next(inputs)
        return x, layer(x)

    def check(result: tuple[Tensor, Tensor]) -> None:
        """The warming calls are made here, so that each size's kernels are checked too."""
        warming = ((tokens[:m], layer(tokens[:m])) for m in _warming_ms())
        for x, y in itertools.chain([result], warming):
            Product(linears.rounded(x, activations), weight).check_c(y)

    return Contender(name, run, check)


def cases(device: torch.device) -> Iterator[Case]:
    tokens = torch.randn(LARGEST_M, K, dtype=torch.bfloat16, device=device)
    dense = torch.randn(N, K, dtype=torch.bfloat16, device=device)
    contenders = [_contender(linears.DENSE, linears.dense(dense), dense, None, tokens)]
    for recipe in RECIPES:
        weight = random_operand(N, K, recipe.weights, device)
        layer = recipe.layer(weight)
        contenders.append(_contender(recipe.name, layer, weight.values, recipe.activations, tokens))
    yield Case(f"{N}×{K}, M from 2 to {LARGEST_M - 1}", contenders)


SUITE = Suite(
    name="new_m",
    title="Host time for an eager layer's first call with each M (activations × weights)",
    cases=cases,
    timer=functools.partial(host_time, calls_per_turn=CALLS_PER_TURN, rotations=ROTATIONS),
    baselines=(linears.DENSE,),
    no_grad=True,
)
