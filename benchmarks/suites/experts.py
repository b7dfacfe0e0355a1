"""Each mixture's layer of experts, and its two grouped products alone.

triton_kernels finds the top k as a part of sorting, so every layer starts from the router's logits. It has
no gate but gpt-oss's, so every model gets that one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import gemm_amax
from benchmarks.contenders import (
    floor,
    fp8_block,
    humming_layers,
    mixtures,
    oracle,
    products,
    routings,
    triton_experts,
)
from benchmarks.contenders.operands import MXFP4, MXFP8, NVFP4, Format, randn, rounded
from benchmarks.contenders.products import BFLOAT16, Recipe
from benchmarks.harness import graphs
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite, Trial, kept
from benchmarks.shapes import MIXTURES, Model

FEW, SOME, MANY, SKEWED = (1, 4), (16, 128), (512, 4096), (256,)
PRODUCT_SIZE = 3.0  # Some of the first product's values then pass the gate's limit.

Routed = Callable[[Tensor, Tensor], Tensor]
"""From (T, H) tokens and their (T, E) logits."""
Product = Callable[[Tensor], products.Layer]
"""From where each group ends, to the product with rows that are sorted so."""


def _routed(layer: mixtures.Layer, top: int) -> Routed:
    def run(x: Tensor, logits: Tensor) -> Tensor:
        largest, index = logits.topk(top, sorted=False)
        return layer(x, index, largest.softmax(-1))

    return run


def _logits(index: Tensor, experts: int) -> Tensor:
    """The chosen experts lead by at least 1, so every top-k finds the same ones."""
    logits = -torch.rand(len(index), experts, device=index.device)
    return logits.scatter(1, index, 1 + torch.rand_like(index, dtype=logits.dtype)).bfloat16()


def _layers(model: Model, tokens: int, device: torch.device) -> Iterator[Contender]:
    index, gate = routings.uniform(model, tokens), mixtures.GPT_OSS

    def trial(format: Format, make: Callable[[Format], Routed]) -> Trial:
        layer, x = make(format), mixtures.tokens(model, tokens, device, PRODUCT_SIZE)
        logits = [_logits(each, model.experts) for each in routings.rotation(model, index, device)]
        reference = _routed(mixtures.reference(mixtures.values(model, format, device), gate), model.top)
        check = partial(oracle.check, reference(x.double(), logits[-1].double()), bound=mixtures.TOLERANCE)
        return Trial(graphs.replay(partial(layer, x), logits, device, tokens), check)

    def ours(format: Format, precision: str = "exact") -> Routed:
        return _routed(mixtures.ours(model, Recipe(format, precision=precision), gate, device), model.top)

    def bfloat16(format: Format) -> Routed:
        return _routed(mixtures.unfused(mixtures.values(model, format, device), gate), model.top)

    def triton(format: Format) -> Routed:
        return triton_experts.Layer(mixtures.weights(model, format, device), model.top)

    rivals = (BFLOAT16, triton_experts.NAME, floor.name(MXFP4.name))
    yield Contender(MXFP4.name, partial(trial, MXFP4, ours), rivals)
    yield Contender(NVFP4.name, partial(trial, NVFP4, ours), (BFLOAT16,))
    invariant = partial(ours, precision="invariant")
    yield Contender("MXFP4, invariant", partial(trial, MXFP4, invariant), (MXFP4.name,))
    yield Contender(BFLOAT16, partial(trial, MXFP4, bfloat16), source=TORCH)
    yield Contender(triton_experts.NAME, partial(trial, MXFP4, triton), source=triton_experts.NAME)
    if tokens not in MANY:
        yield floor.contender(MXFP4.name, partial(routings.bytes_in_use, model, index, MXFP4), device)


def _grouped_gemm(model: Model, fast: bool, device: torch.device) -> list[Product]:
    """The fast ones include the quantizer, as humming's FP8 mode includes its cast."""

    def product(b: gemm_amax.BlockScaledTensor, ends: Tensor) -> products.Layer:
        if fast:
            return lambda x: gemm_amax.grouped_gemm(gemm_amax.quantize(x, "mxfp8"), b, ends, precision="fast")
        return lambda x: gemm_amax.grouped_gemm(x, b, ends)

    return [partial(product, weight.tensor()) for weight in mixtures.weights(model, MXFP4, device)]


def _as_on_sm100(model: Model, device: torch.device) -> list[Product]:
    """Its kernels for plain rows have only `mma.sync`, so Hopper can run them."""
    from gemm_amax import _routes
    from gemm_amax._core.problem import GemmProblem

    arch = _routes.supported_device(device, "the benchmark").arch

    def change(kind: GemmProblem, usual: _routes.Offer) -> _routes.Offer:
        return _routes.candidates("sm_100a", kind) if arch == "sm_90a" else usual

    def steered(product: Product, ends: Tensor) -> products.Layer:
        return _routes.replaced(arch, GemmProblem, change)(product(ends))

    return [partial(steered, product) for product in _grouped_gemm(model, False, device)]


def _grouped_mm(model: Model, device: torch.device) -> list[Product]:
    def product(matrices: Tensor, ends: Tensor) -> products.Layer:
        return lambda x: mixtures.grouped_mm(x, matrices, ends)

    return [partial(product, matrices) for matrices in mixtures.values(model, MXFP4, device)]


@kept
def _humming(model: Model, fp8: bool, device: torch.device) -> list[Product]:
    def product(layer: humming_layers.Tuned, ends: Tensor) -> products.Layer:
        return partial(layer.grouped, bounds=functional.pad(ends, (1, 0)))

    ms = sorted(tokens * model.top for tokens in (*FEW, *SOME, *MANY, *SKEWED))
    layers = [humming_layers.Tuned(weight, ms, fp8) for weight in mixtures.weights(model, MXFP4, device)]
    humming_layers.compile_together(layers)
    return [partial(product, layer) for layer in layers]


def _products(
    route: Callable[..., Tensor], model: Model, tokens: int, device: torch.device
) -> Iterator[Contender]:
    def trial(
        make: Callable[[], Sequence[Product]], bound: float, activations: Format | None = None
    ) -> Trial:
        rotation = routings.rotation(model, route(model, tokens), device)
        ends = [each.flatten().bincount(minlength=model.experts).cumsum(0).int() for each in rotation]
        both, xs = make(), [randn(tokens * model.top, k, device=device) for _, k in model.mlp]
        pairs = zip(xs, mixtures.values(model, MXFP4, device), strict=True)
        expected = [mixtures.group_by_group(rounded(x, activations).double(), w, ends[-1]) for x, w in pairs]
        return products.in_turn([[product(each) for product in both] for each in ends], xs, expected, bound)

    for recipe in (Recipe(MXFP4), Recipe(MXFP4, MXFP8, "fast")):
        fast = recipe.precision == "fast"
        peer = humming_layers.name(MXFP4, fast)
        ours = partial(
            trial, partial(_grouped_gemm, model, fast, device), recipe.tolerance, recipe.activations
        )
        theirs = partial(trial, partial(_humming, model, fast, device), humming_layers.tolerance(fast))
        yield Contender(recipe.name, ours, (BFLOAT16, peer))
        yield Contender(peer, theirs, source=humming_layers.SOURCE)
    if tokens in MANY:
        as_on_sm100 = partial(trial, partial(_as_on_sm100, model, device), oracle.TOLERANCE)
        yield Contender("MXFP4, on SM100's kernels", as_on_sm100, (BFLOAT16,))
    yield Contender(
        BFLOAT16, partial(trial, partial(_grouped_mm, model, device), oracle.TOLERANCE), source=TORCH
    )


SUITE = Suite(
    "experts",
    "GPU time for a layer of experts from the router's logits, and for its two products on sorted rows.",
    seconds=60,
    kinds=[
        Kind("The layer, 1 to 4 tokens", _layers, MIXTURES, FEW),
        Kind("The layer, 16 to 128 tokens", _layers, MIXTURES, SOME),
        Kind("The layer, 512 to 4096 tokens", _layers, MIXTURES, MANY),
        Kind("The products, 1 to 4 tokens", partial(_products, routings.uniform), MIXTURES, FEW),
        Kind("The products, 16 to 128 tokens", partial(_products, routings.uniform), MIXTURES, SOME),
        Kind("The products, 512 to 4096 tokens", partial(_products, routings.uniform), MIXTURES, MANY),
        Kind("The products, 256 tokens, skewed", partial(_products, routings.skewed), MIXTURES, SKEWED),
        Kind(
            "The products, 256 and 1024 rows an expert",
            fp8_block.grouped,
            fp8_block.WITH_EXPERTS,
            (256, 1024),
        ),
    ],
)
