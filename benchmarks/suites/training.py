"""Forward and backward together: through frozen, quantized weights, and through a Linear in float8."""

import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.contenders import lora, mixtures, oracle, products, routings
from benchmarks.contenders.compiling import compile_module
from benchmarks.contenders.operands import MXFP4, NVFP4, randn
from benchmarks.contenders.products import BFLOAT16, Recipe
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite, Trial
from benchmarks.harness.timing import Batch, temporary_bytes, wall_time
from benchmarks.shapes import DENSE, MIXTURES, Model, named
from gemm_amax import float8

TOKENS = (512, 2048, 8192)
DEQUANTIZING = "dequantizing"
RECIPES = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
OWN_RECIPES = ("mxfp8", "blockwise")  # Their casts are kernels of ours, so they need no compiling.
# Several roundings to bfloat16, and in float8 fast accumulation. A cast to float8 costs 4e-2.
BOUND = 3 * 2**-8


@torch.enable_grad()
def _step(
    layer: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, weights: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The output, and the gradients of the inputs and of `weights`."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = layer(*leaves)
    return [y.detach(), *torch.autograd.grad(y, (*leaves, *weights), grad)]


def _trial(run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor], bound: float) -> Trial:
    memory = partial(temporary_bytes, run, expected[0].device)
    return Trial(Batch(run), partial(oracle.check_each, expected, bound=bound), memory)


def _linears(model: Model, tokens: int, device: torch.device) -> Iterator[Contender]:
    def trial(recipe: Recipe | None) -> Trial:
        steps, expected = [], []
        for weight in products.weights(model.projections, NVFP4, device):
            n, k = weight.values.shape
            x, grad = randn(tokens, k, device=device), randn(tokens, n, device=device)
            values = weight.values if recipe else randn(n, k, device=device)
            layer = recipe.linear(weight) if recipe else partial(functional.linear, weight=values)
            steps.append(partial(_step, layer, [x], grad))
            expected += [oracle.product(x, values).float(), oracle.product(grad, values.T).float()]
        return _trial(lambda: [result for step in steps for result in step()], expected, oracle.TOLERANCE)

    yield Contender(NVFP4.name, partial(trial, Recipe(NVFP4)), (BFLOAT16,))
    yield Contender(BFLOAT16, partial(trial, None), source=TORCH)


def _experts(model: Model, tokens: int, device: torch.device) -> Iterator[Contender]:
    gate = mixtures.SWIGLU

    def trial(make: Callable[[], mixtures.Layer]) -> Trial:
        index, shares = routings.with_shares(model, tokens, device)
        x, grad = mixtures.tokens(model, tokens, device), randn(tokens, model.hidden, device=device)

        def step(layer: mixtures.Layer, x: Tensor, shares: Tensor, grad: Tensor) -> list[Tensor]:
            y, x_grad, shares_grad = _step(lambda x, shares: layer(x, index, shares), [x, shares], grad)
            return [y, x_grad, shares_grad.flatten()]  # A token's few terms may all be near zero.

        reference = mixtures.reference(mixtures.values(model, MXFP4, device), gate)
        expected = step(reference, x.float(), shares.float(), grad.float())
        return _trial(partial(step, make(), x, shares, grad), expected, BOUND)

    def bfloat16() -> mixtures.Layer:
        return mixtures.unfused(mixtures.values(model, MXFP4, device), gate)

    def dequantizing() -> mixtures.Layer:
        """Once in each step, by our kernel. The backward pass uses the same copy."""
        stored = [weight.tensor() for weight in mixtures.weights(model, MXFP4, device)]
        return lambda *inputs: mixtures.unfused([w.dequantize(torch.bfloat16) for w in stored], gate)(*inputs)

    ours = partial(mixtures.ours, model, Recipe(MXFP4), gate, device)
    yield Contender(MXFP4.name, partial(trial, ours), (BFLOAT16, DEQUANTIZING))
    yield Contender(BFLOAT16, partial(trial, bfloat16), source=TORCH)
    yield Contender(DEQUANTIZING, partial(trial, dequantizing), source=TORCH)


def _lora(model: Model, tokens: int, device: torch.device) -> Iterator[Contender]:
    """All are held to the gradients of a first step in bfloat16."""

    def trial(quantized: lora.Parts) -> Trial:
        check = partial(lora.check, lora.dense_gradients(model, tokens, device))
        step = lora.Step(model, tokens, device, quantized)
        return Trial(Batch(step), check, lambda: step.held_bytes() + temporary_bytes(step, device))

    yield Contender("MXFP4 experts", partial(trial, lora.AS_SHIPPED), (BFLOAT16,))
    yield Contender("MXFP4 experts and attention", partial(trial, lora.WITH_ATTENTION), (BFLOAT16,))
    yield Contender(BFLOAT16, partial(trial, lora.DENSE), source=TORCH)


def _float8(recipe: str, model: Model, tokens: int, device: torch.device) -> Iterator[Contender]:
    """The gate and up projection. A recipe is held to its own casts, multiplied in float32."""

    def trial(library_name: str | None) -> Trial:
        n, k = model.mlp[0]
        linear = nn.Linear(k, n, bias=False, device=device, dtype=torch.bfloat16)
        x, grad = randn(tokens, k, device=device), randn(tokens, n, device=device)
        twin: nn.Module = linear
        layer, weight = linear.__call__, linear.weight
        if library_name:
            library = importlib.import_module(library_name)
            config = library.Float8LinearConfig.from_recipe_name(recipe)
            converted = library.convert_to_float8_training(copy.deepcopy(linear), config=config)
            layer, weight = compile_module(converted) if recipe in RECIPES else converted, converted.weight
            emulating = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
            twin = float8.Float8Linear.from_float(linear, emulating)
        expected = [each.float() for each in _step(twin, [x], grad, [linear.weight])]
        return _trial(partial(_step, layer, [x], grad, [weight]), expected, BOUND)

    yield Contender(f'`"{recipe}"`', partial(trial, float8.__name__), (BFLOAT16, "torchao"))
    yield Contender(BFLOAT16, partial(trial, None), source=TORCH)
    if recipe in RECIPES:
        yield Contender("torchao", partial(trial, "torchao.float8"), source="torchao")


SUITE = Suite(
    "training",
    "GPU time for a forward and a backward pass. Memory is the most that they allocate. A LoRA step has the "
    "host's time too, and its memory includes the model and the optimizer.",
    seconds=180,
    kinds=[
        Kind("Frozen projections, 512 to 8192 tokens", _linears, DENSE, TOKENS),
        Kind("Frozen experts, 512 to 8192 tokens", _experts, MIXTURES, TOKENS),
        Kind("A LoRA step, 2048 tokens", _lora, named("gpt-oss-20b"), (2048,), wall_time),
        *(Kind("A Linear with block scales", partial(_float8, r), DENSE, (8192,)) for r in OWN_RECIPES),
        *(
            Kind(
                "A compiled Linear in float8",
                partial(_float8, r),
                named("Llama-3-8B"),
                (8192,),
                compiles=True,
            )
            for r in RECIPES
        ),
    ],
)
