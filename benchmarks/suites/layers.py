"""`BlockScaledLinear` from a 16-bit input, summed over each dense model's four projections."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.contenders import floor, fp8_block, humming_layers, products
from benchmarks.contenders.operands import FORMATS, MXFP4, MXFP8, NVFP4, Format
from benchmarks.contenders.products import BFLOAT16, Recipe
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite, Trial, kept
from benchmarks.shapes import DENSE, Model

FEW, SOME, MANY, FAST = (1, 8), (16, 48, 128), (200, 640, 2048), (128, 1024, 4096)
WITH_HUMMING = (NVFP4, MXFP4)


@kept
def _humming_layers(
    model: Model, ms: tuple[int, ...], format: Format, device: torch.device
) -> list[list[products.Layer]]:
    tuned = partial(humming_layers.Tuned, ms=ms, fp8=ms == FAST)
    copies = products.rotating(products.weights(model.projections, format, device), tuned)
    humming_layers.compile_together(copies[0])
    return copies


def _humming(model: Model, m: int, format: Format, fp8: bool, device: torch.device) -> Contender:
    def make() -> Trial:
        values = [weight.values for weight in products.weights(model.projections, format, device)]
        ms = FAST if fp8 else next(each for each in (FEW, SOME, MANY) if m in each)
        copies = _humming_layers(model, ms, format, device)
        return products.on_plain_rows(copies, values, m, humming_layers.tolerance(fp8))

    return Contender(humming_layers.name(format, fp8), make, source=humming_layers.SOURCE)


def _exact(model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    ours = partial(partial, products.linears, model.projections, m, device)
    for format in FORMATS:
        rivals = (BFLOAT16, humming_layers.name(format, False), floor.name(format.name))
        yield Contender(format.name, ours(Recipe(format)), rivals)
    for format in (NVFP4, MXFP4):
        yield Contender(
            f"{format.name}, float16", ours(Recipe(format), torch.float16), (BFLOAT16, format.name)
        )
    invariant = Recipe(NVFP4, precision="invariant")
    yield Contender(invariant.name, ours(invariant), (NVFP4.name,))
    yield Contender(BFLOAT16, partial(products.bfloat16, model.projections, m, device), source=TORCH)
    yield from (_humming(model, m, format, False, device) for format in WITH_HUMMING)
    if m in FEW:
        yield floor.contender(NVFP4.name, partial(products.stored_bytes, model.projections, NVFP4), device)


def _fast(model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    for recipe in (Recipe(MXFP4, MXFP8, "fast"), Recipe(MXFP8, MXFP8, "fast")):
        ours = partial(products.linears, model.projections, m, device, recipe)
        yield Contender(recipe.name, ours, (BFLOAT16, humming_layers.name(recipe.weights, True)))
    yield Contender(BFLOAT16, partial(products.bfloat16, model.projections, m, device), source=TORCH)
    yield _humming(model, m, MXFP4, True, device)


SUITE = Suite(
    "layers",
    "GPU time for a block's four projections.",
    seconds=100,
    kinds=[
        Kind("1 to 8 rows", _exact, DENSE, FEW),
        Kind("16 to 128 rows", _exact, DENSE, SOME),
        Kind("200 to 2048 rows", _exact, DENSE, MANY),
        Kind("128 to 4096 rows", _fast, DENSE, FAST),
        Kind("FP8 block, 1 to 64 rows", fp8_block.layers, fp8_block.MODELS, (1, 16, 64)),
        Kind("FP8 block, 256 to 4096 rows", fp8_block.layers, fp8_block.MODELS, (256, 1024, 4096)),
    ],
)
