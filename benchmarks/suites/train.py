"""A linear layer's forward and backward, compiled: each float8 recipe beside bfloat16 and torchao."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor, nn

from benchmarks.harness import Absent, Case, Contender, Suite, WrongResultError
from benchmarks.timing import batch_time
from gemm_amax import float8

TOKENS, FEATURES = 16384, 8192
BFLOAT16 = "bfloat16"
TORCHAO_RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
RESULTS = ("output", "grad_input", "grad_weight")
# Up to three roundings to bfloat16, one of them the emulation's, and fast accumulation. A cast costs 4e-2.
BOUND = 3 * 2**-8


def torchao_name(recipe: str) -> str:
    return f"torchao {recipe}"


def converted(linear: nn.Linear, library: ModuleType, recipe: str) -> nn.Module:
    config = library.Float8LinearConfig.from_recipe_name(recipe)
    return library.convert_to_float8_training(copy.deepcopy(linear), config=config)


def emulated(linear: nn.Linear, recipe: str, x: Tensor, grad: Tensor) -> Sequence[Tensor]:
    """The recipe's casts, multiplied in float32."""
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    layer = float8.Float8Linear.from_float(linear, replace(config, emulate=True))
    return step(layer, linear.weight, x, grad)


def step(layer: Callable[[Tensor], Tensor], weight: Tensor, x: Tensor, grad: Tensor) -> Sequence[Tensor]:
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, weight), grad)


def check(expected: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Row by row. What has been read is poisoned, since the next call gets the same memory."""
    for name, wanted, got in zip(RESULTS, expected, results, strict=True):
        error = ((got.float() - wanted).norm(dim=1) / wanted.float().norm(dim=1)).max().item()
        got.fill_(torch.nan)
        if not error <= BOUND:
            raise WrongResultError(
                f"a row of {name} has relative error {error:.1e}, expected at most {BOUND:.1e}"
            )


def contender(name: str, layer: nn.Module, x: Tensor, grad: Tensor, expected: Sequence[Tensor]) -> Contender:
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    run = functools.partial(step, compiled, layer.get_parameter("weight"), x, grad)
    return Contender(name, run, functools.partial(check, expected))


def cases(device: torch.device) -> Iterator[Case]:
    torchao: ModuleType | ImportError
    try:
        torchao = importlib.import_module("torchao.float8")
    except ImportError as error:
        torchao = error
    linear = nn.Linear(FEATURES, FEATURES, bias=False, device=device, dtype=torch.bfloat16)
    x, grad = torch.randn(2, TOKENS, FEATURES, device=device, dtype=torch.bfloat16)
    x, grad = x.clone().requires_grad_(), grad.clone()

    contenders: list[Contender | Absent] = [
        contender(BFLOAT16, linear, x, grad, step(linear, linear.weight, x, grad))
    ]
    for recipe in (*TORCHAO_RECIPES, "mxfp8"):
        expected = emulated(linear, recipe, x, grad)
        contenders.append(contender(recipe, converted(linear, float8, recipe), x, grad, expected))
        if recipe not in TORCHAO_RECIPES:
            continue
        name = torchao_name(recipe)
        if isinstance(torchao, ImportError):
            contenders.append(Absent(name, str(torchao)))
        else:
            contenders.append(contender(name, converted(linear, torchao, recipe), x, grad, expected))
    yield Case(f"{TOKENS} tokens, {FEATURES}×{FEATURES}", contenders)


SUITE = Suite(
    name="train",
    title="GPU time for a linear layer's forward and backward, compiled",
    cases=cases,
    timer=functools.partial(batch_time, rotations=4),
    baselines=(BFLOAT16, *map(torchao_name, TORCHAO_RECIPES)),
)
