"""What a call costs the CPU. That hardly depends on the weights, so two models of each type suffice."""

import random
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

import gemm_amax
from benchmarks.contenders import block_scaled, mixtures, oracle, routings
from benchmarks.contenders.compiling import compile_module
from benchmarks.contenders.operands import (
    MXFP4,
    MXFP8,
    NVFP4,
    Operand,
    encode,
    randn,
    random_operand,
    rounded,
)
from benchmarks.contenders.products import BFLOAT16, Recipe
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite, Trial, kept
from benchmarks.harness.timing import Batch, host_time
from benchmarks.shapes import Model, named

DENSE, MIXTURES = named("Qwen3-0.6B", "Llama-3-70B/8"), named("Qwen3-30B-A3B", "Qwen1.5-MoE-A2.7B")
RECIPES = (Recipe(NVFP4), Recipe(MXFP8, MXFP8))
CALLS = 20  # in a sample. The GPU's queue holds a thousand launches or so.
NEW_SIZE_CALLS = 4
STACKED = 16
SCALED_MM = "`torch._scaled_mm`"


def _repeated(call: Callable[[], Any], check: Callable[[Any], None], count: int = CALLS) -> Trial:
    def run() -> Any:
        for _ in range(count - 1):
            call()
        return call()

    return Trial(Batch(run, count), check)


def _warming_sizes(largest: int) -> list[int]:
    """These load the kernels for every size. The largest is first, to leave the allocator room for any."""
    return [largest, *(2**power + 1 for power in range(1, (largest - 2).bit_length()))]


@kept
def _unused_sizes(largest: int) -> Iterator[int]:
    """One supply for all contenders, since they may share what the library remembers."""
    sizes = sorted(set(range(2, largest)) - set(_warming_sizes(largest)))
    random.Random(0).shuffle(sizes)
    return iter(sizes)


def _with_new_sizes(call: Callable[[int], Any], check: Callable[[Any], None], largest: int) -> Trial:
    for size in _warming_sizes(largest):
        check(call(size))
    sizes = _unused_sizes(largest)
    return _repeated(lambda: call(next(sizes)), check, NEW_SIZE_CALLS)


def _linear(weight: Operand, bias: Tensor | None, recipe: Recipe | None) -> nn.Module:
    if recipe:
        return recipe.linear(weight, bias)
    n, k = weight.values.shape
    layer = nn.Linear(k, n, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.values)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def _each_recipe(trial: Callable[[Recipe | None], Trial]) -> Iterator[Contender]:
    yield from (Contender(recipe.name, partial(trial, recipe), (BFLOAT16,)) for recipe in RECIPES)
    yield Contender(BFLOAT16, partial(trial, None), source=TORCH)


def _linears(model: Model, rows: int, device: torch.device) -> Iterator[Contender]:
    """The output projection, with a bias: on one row again and again, or on any number up to `rows`."""

    def trial(recipe: Recipe | None) -> Trial:
        n, k = model.attention[1]
        weight = random_operand((n, k), recipe.weights if recipe else MXFP8, device)
        x, bias = randn(rows, k, device=device), k**0.5 * randn(n, device=device)
        layer = _linear(weight, bias, recipe)
        expected = oracle.product(rounded(x, recipe.activations if recipe else None), weight.values) + bias
        if rows == 1:
            return _repeated(partial(layer, x), partial(oracle.check, expected))
        return _with_new_sizes(lambda m: layer(x[:m]), lambda y: oracle.check(expected[: len(y)], y), rows)

    return _each_recipe(trial)


def _stacks(model: Model, rows: int, device: torch.device) -> Iterator[Contender]:
    """Each weight permutes and changes signs. No sum rounds, so the stack has one product's tolerance."""

    def trial(recipe: Recipe | None) -> Trial:
        size, format = model.hidden, recipe.weights if recipe else MXFP8
        signs = torch.randint(2, (STACKED, size), device=device) * 2.0 - 1
        matrices = [each.diag()[torch.randperm(size, device=device)] for each in signs]
        layers = [_linear(encode(matrix, MXFP8), None, None) for matrix in matrices]
        stack = nn.Sequential(*layers)
        if recipe:
            gemm_amax.nn.quantize_model(stack, format.key, **recipe.options)
        x = randn(rows, size, device=device)
        whole = reduce(torch.mm, reversed(matrices))
        expected = oracle.product(rounded(x, recipe.activations if recipe else None), whole)
        return _repeated(partial(compile_module(stack), x), partial(oracle.check, expected), count=4)

    return _each_recipe(trial)


def _experts(model: Model, largest: int, device: torch.device) -> Iterator[Contender]:
    def trial(recipe: Recipe | None, tokens: int) -> Trial:
        values, gate = mixtures.values(model, MXFP4, device), mixtures.SWIGLU
        layer = mixtures.ours(model, recipe, gate, device) if recipe else mixtures.unfused(values, gate)
        x, (index, shares) = (
            mixtures.tokens(model, tokens, device),
            routings.with_shares(model, tokens, device),
        )
        reference = mixtures.reference(values, gate, recipe.activations if recipe else None)
        expected = reference(x.double(), index, shares.double())

        def check(y: Tensor) -> None:
            oracle.check(expected[: len(y)], y, mixtures.TOLERANCE)

        if tokens == 1:
            return _repeated(partial(layer, x, index, shares), check, CALLS // 2)
        return _with_new_sizes(lambda t: layer(x[:t], index[:t], shares[:t]), check, tokens)

    plain, quantizing = Recipe(MXFP4), Recipe(MXFP4, MXFP8)
    yield Contender(plain.name, partial(trial, plain, 1), (BFLOAT16,))
    yield Contender(quantizing.name, partial(trial, quantizing, 1), (BFLOAT16, plain.name))
    yield Contender("MXFP4, a new T each time", partial(trial, plain, largest), (plain.name,))
    yield Contender(BFLOAT16, partial(trial, None, 1), source=TORCH)


def _execute(a: Operand, b: Operand) -> Callable[[], Any]:
    (left, sfa), (right, sfb) = a.for_operator(), b.for_operator()
    c = a.values.new_full((1, len(a.values), len(b.values)), torch.nan).permute(1, 2, 0)
    tensors = left, right, sfa, sfb, c, torch.zeros(1, 1, 1, device=c.device)
    operator = gemm_amax.GemmAmax(*tensors, sf_vec_size=a.format.block)
    operator.compile()

    def call() -> Any:
        operator.execute(*tensors)
        return tensors[4:]

    return call


def _operators(model: Model, rows: int, device: torch.device) -> Iterator[Contender]:
    def operands() -> list[Operand]:
        n, k = model.attention[1]
        return [random_operand((each, k), MXFP8, device) for each in (rows, n)]

    def trial(bind: Callable[[Operand, Operand], Callable[[], Any]]) -> Trial:
        a, b = operands()
        return _repeated(bind(a, b), partial(oracle.check, oracle.product(a.values, b.values)))

    def bound(entry: block_scaled.Entry, a: Operand, b: Operand) -> Callable[[], Any]:
        return partial(entry.multiply, entry.prepare(a), entry.prepare(b))

    def scaled_mm() -> Trial:
        """The fp8 elements with one scale for each tensor, in place of their block scales."""
        a, b = (each.element_bytes.view(MXFP8.element_dtype) for each in operands())
        one = torch.ones((), device=device)
        call = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
        return _repeated(call, partial(oracle.check, oracle.product(a.float(), b.float())))

    yield Contender("`GemmAmax.execute`", partial(trial, _execute), (SCALED_MM,))
    yield Contender(
        "`gemm_amax_wrapper`", partial(trial, partial(bound, block_scaled.OPERATOR)), (SCALED_MM,)
    )
    yield Contender("`gemm`", partial(trial, partial(bound, block_scaled.GEMM)), (SCALED_MM,))
    yield Contender(SCALED_MM, scaled_mm, source=TORCH)


SUITE = Suite(
    "host",
    "Time until a call returns, without waiting for its kernels.",
    seconds=40,
    kinds=[
        Kind("A Linear, one token", _linears, DENSE, (1,), host_time),
        Kind("A Linear, a new M each time", _linears, DENSE, (2048,), host_time),
        Kind("An MXFP8 product", _operators, DENSE, (128,), host_time),
        Kind("A layer of experts", _experts, MIXTURES, (512,), host_time),
        Kind(f"{STACKED} compiled Linears, one token", _stacks, DENSE[:1], (1,), host_time, compiles=True),
    ],
)
