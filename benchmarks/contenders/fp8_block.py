"""FP8 with float32 scales for 1×128 tokens and 128×128 weights: ours, DeepGEMM, and bfloat16."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemm_amax
from benchmarks.contenders import mixtures, oracle, products, routings
from benchmarks.contenders.operands import randn
from benchmarks.contenders.products import BFLOAT16, Layer
from benchmarks.harness import graphs
from benchmarks.harness.cases import TORCH, Contender, Trial, kept
from benchmarks.shapes import DENSE, MIXTURES, Model, Shape, named
from gemm_amax.nn import BlockScaledLinear

FORMAT, BLOCK = "fp8_block", 128
NAME, DEEP_GEMM, SOURCE = "FP8 block", "DeepGEMM", "deep_gemm"
MODELS = (*DENSE, *named("DeepSeek-V3/8"))
WITH_EXPERTS = [model for model in MIXTURES if model.hidden % BLOCK == 0]  # DeepGEMM takes only whole blocks.
# The largest of DeepSeek-V3's projections and its shared expert, each whole.
_DEEPSEEK = ((24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048))
_CASTING = 4e-2  # what rounding the tokens to e4m3 may cost a row


class Stored(NamedTuple):
    """As a checkpoint has it, with one row of scales for `rows` rows."""

    elements: Tensor
    scales: Tensor
    rows: int

    @classmethod
    def of(cls, x: Tensor, rows: int) -> "Stored":
        blocks = x.float().unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, rows))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
        return cls((blocks / scales).view(x.shape).to(torch.float8_e4m3fn), scales.squeeze((-3, -1)), rows)

    def values(self) -> Tensor:
        by_row = self.scales.repeat_interleave(self.rows, -2)
        return (self.elements.float().unflatten(-1, (-1, BLOCK)) * by_row[..., None]).flatten(-2)

    def ours(self) -> gemm_amax.BlockScaledTensor:
        by_row = self.scales.repeat_interleave(self.rows, -2)
        return gemm_amax.BlockScaledTensor.from_plain(self.elements.clone(), by_row, FORMAT)

    def theirs(self) -> tuple[Tensor, Tensor]:
        """DeepGEMM would transpose the tokens' scales on each call."""
        return self.elements.clone(), self.scales.T.contiguous().T if self.rows == 1 else self.scales.clone()


def _projections(model: Model) -> Sequence[Shape]:
    return _DEEPSEEK if model.family == "deepseek_v3" else model.projections


@kept
def _weights(shapes: Sequence[tuple[int, ...]], device: torch.device) -> list[Stored]:
    return [Stored.of(randn(*shape, device=device), BLOCK) for shape in shapes]


def _copies(stored: Sequence[Stored], layer: Callable[[Stored], Layer]) -> list[list[Layer]]:
    nbytes = sum(each.elements.numel() for each in stored)
    return graphs.copies(lambda: list(map(layer, stored)), nbytes, stored[0].elements.device)


def _our_product(weight: Stored) -> Layer:
    return functools.partial(gemm_amax.gemm, b=weight.ours(), precision="fast")


def _their_product(weight: Stored) -> Layer:
    import deep_gemm

    b = weight.theirs()

    def multiply(a: tuple[Tensor, Tensor]) -> Tensor:
        c = a[0].new_empty((len(a[0]), len(b[0])), dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt(a, b, c)
        return c

    return multiply


def _their_layer(weight: Stored) -> Layer:
    from benchmarks.contenders.triton_quantizer import quantize

    multiply = _their_product(weight)
    return lambda x: multiply(quantize(x))


def dense(model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    """On tokens that are quantized already."""
    shapes = _projections(model)

    def trial(layer: Callable[[Stored], Layer], form: Callable[[Stored], Any]) -> Trial:
        stored, tokens = (
            _weights(shapes, device),
            [Stored.of(randn(m, k, device=device), 1) for _, k in shapes],
        )
        expected = [oracle.product(a.values(), b.values()) for a, b in zip(tokens, stored, strict=True)]
        return products.in_turn(
            _copies(stored, layer), list(map(form, tokens)), expected, oracle.FAST_TOLERANCE
        )

    yield Contender(NAME, functools.partial(trial, _our_product, Stored.ours), (BFLOAT16, DEEP_GEMM))
    yield Contender(DEEP_GEMM, functools.partial(trial, _their_product, Stored.theirs), source=SOURCE)
    yield Contender(BFLOAT16, functools.partial(products.bfloat16, shapes, m, device), source=TORCH)


def layers(model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    """On a bfloat16 input."""
    shapes, quantizing = _projections(model), {"activations": FORMAT, "precision": "fast"}

    def trial(layer: Callable[[Stored], Layer], bound: float) -> Trial:
        stored = _weights(shapes, device)
        return products.on_plain_rows(_copies(stored, layer), [each.values() for each in stored], m, bound)

    def ours(bound: float, **options: Any) -> Callable[[], Trial]:
        return functools.partial(trial, lambda weight: BlockScaledLinear(weight.ours(), **options), bound)

    loose, rivals = oracle.FAST_TOLERANCE + _CASTING, (BFLOAT16, DEEP_GEMM)
    yield Contender(NAME, ours(oracle.TOLERANCE), rivals)
    yield Contender(f"{NAME} × {NAME}, fast", ours(loose, **quantizing), rivals)
    yield Contender(DEEP_GEMM, functools.partial(trial, _their_layer, loose), source=SOURCE)
    yield Contender(BFLOAT16, functools.partial(products.bfloat16, shapes, m, device), source=TORCH)


def _our_experts(a: Stored, b: Stored, ends: Tensor) -> tuple[Layer, Any, Tensor | slice]:
    """The product, its operand, and where each of the tokens' rows is in its result."""
    return (
        functools.partial(gemm_amax.grouped_gemm, b=b.ours(), offs=ends, precision="fast"),
        a.ours(),
        slice(None),
    )


def _their_experts(a: Stored, b: Stored, ends: Tensor) -> tuple[Layer, Any, Tensor | slice]:
    """Its groups start at multiples of 128 rows. The tokens are laid out so beforehand."""
    import deep_gemm

    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    owners = ends.new_tensor(
        [e if row < size else -1 for e, size in enumerate(sizes) for row in range(size + -size % BLOCK)]
    )
    sources, weights = ((owners >= 0).cumsum(0) - 1), b.theirs()
    padded = Stored(a.elements.view(torch.uint8)[sources].view(a.elements.dtype), a.scales[sources], 1)

    def multiply(tokens: tuple[Tensor, Tensor]) -> Tensor:
        c = owners.new_empty((len(owners), b.elements.shape[1]), dtype=torch.bfloat16)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(tokens, weights, c, owners)
        return c

    return multiply, padded.theirs(), (owners >= 0).nonzero()[:, 0]


def _bfloat16_experts(a: Stored, b: Stored, ends: Tensor) -> tuple[Layer, Any, Tensor | slice]:
    multiply = functools.partial(mixtures.grouped_mm, matrices=b.values().bfloat16(), ends=ends)
    return multiply, a.values().bfloat16(), slice(None)


def grouped(model: Model, rows: int, device: torch.device) -> Iterator[Contender]:
    """Both products of a mixture, on quantized tokens, of which an expert has so many `rows` on average."""
    tokens = rows * model.experts // model.top

    def trial(make: Callable[[Stored, Stored, Tensor], tuple[Layer, Any, Tensor | slice]]) -> Trial:
        ends = (
            routings.uniform(model, tokens)
            .flatten()
            .bincount(minlength=model.experts)
            .cumsum(0)
            .int()
            .to(device)
        )
        stored = _weights(tuple((model.experts, *shape) for shape in model.mlp), device)
        pairs = [
            (Stored.of(randn(tokens * model.top, b.elements.shape[-1], device=device), 1), b) for b in stored
        ]
        expected = [mixtures.group_by_group(a.values(), b.values(), ends) for a, b in pairs]
        both, inputs, places = zip(*(make(a, b, ends) for a, b in pairs), strict=True)
        whole = products.in_turn([both], inputs, expected, oracle.FAST_TOLERANCE)

        def check(results: Sequence[Any]) -> None:
            own = zip(results, places, strict=True)
            whole.check([each if isinstance(place, slice) else each[place] for each, place in own])

        return Trial(whole.batch, check)

    yield Contender(NAME, functools.partial(trial, _our_experts), (BFLOAT16, DEEP_GEMM))
    yield Contender(DEEP_GEMM, functools.partial(trial, _their_experts), source=SOURCE)
    yield Contender(BFLOAT16, functools.partial(trial, _bfloat16_experts), source=TORCH)
