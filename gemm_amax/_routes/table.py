"""What is built: the routes of each architecture, for every kind of problem that an entry can describe."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from api_base.device import CPU
from gemm_amax._core.formats import PARTNERS
from gemm_amax._core.problem import (
    ANY,
    ActivateProblem,
    Amax,
    AnyProblem,
    Choices,
    CombineProblem,
    DeepSpeed,
    DequantizeProblem,
    Epilogue,
    GemmProblem,
    Grouping,
    Operand,
    QuantizeProblem,
    ScatterProblem,
    Tiling,
)
from gemm_amax._core.route import Candidate, Route
from gemm_amax._core.validation import TILE_SIDES
from gemm_amax._routes import (
    dense,
    dequantizing,
    fp8_block,
    gemv,
    invariant,
    narrow,
    quantize,
    routing,
    sm120,
    tcgen05,
    transposed,
    wide,
)
from gemm_amax._routes.reference import deepspeed, product
from gemm_amax._routes.reference import quantize as reference_quantize
from gemm_amax._routes.reference import routing as reference_routing
from gemm_amax_kernels.config.arguments import Activation
from gemm_amax_kernels.config.formats import (
    BF16,
    BLOCKINGS,
    E2M1,
    E4M3,
    E5M2,
    F16,
    F32,
    FORMATS,
    FP8_BLOCK,
    OUTPUTS,
    WIDE,
    Rounding,
    WeightByte,
)


class Backend(NamedTuple):
    name: str
    routes: Mapping[type, Sequence[Route[Any]]]  # by the type of problem
    is_native: bool = False  # its tensor cores take block-scaled operands as they are


def _only(
    route: Route[GemmProblem], is_invariant: bool = False, takes_choices: bool = False
) -> Route[GemmProblem]:
    """Without the problems that are for a route of their own. No pass quantizes to float32 scales."""

    def candidates(kind: GemmProblem) -> Iterable[Candidate[GemmProblem]]:
        has_choices = kind.groups and kind.groups.choices
        fits = (kind.precision == "invariant") == is_invariant and (takes_choices or not has_choices)
        is_apart = kind.b.is_transposed or kind.a.rounded_to == FORMATS[FP8_BLOCK.name]
        return route(kind) if fits and not is_apart else ()

    return candidates


def _gpu(
    name: str,
    native_fp4: bool,
    few_rows: Route[GemmProblem],
    in_order: Route[GemmProblem],
    backward: Route[GemmProblem],
    *products: Route[GemmProblem],
) -> Backend:
    special = (_only(few_rows, takes_choices=True), _only(in_order, is_invariant=True), backward)
    routes: dict[type, Sequence[Route[Any]]] = {
        GemmProblem: [*special, *map(_only, (*products, deepspeed.candidates))],
        QuantizeProblem: [lambda kind: quantize.quantizers(kind, native_fp4)],
        DequantizeProblem: [quantize.dequantizers],
        ScatterProblem: [routing.scatters, reference_routing.scatters],
        CombineProblem: [routing.combines, reference_routing.combines],
        ActivateProblem: [routing.activations, reference_routing.activations],
    }
    return Backend(name, routes, tcgen05.candidates in products or sm120.candidates in products)


def _beside_tcgen05(route: Route[GemmProblem]) -> Route[GemmProblem]:
    """Without the problems that tcgen05 takes at any size."""

    def candidates(kind: GemmProblem) -> Iterable[Candidate[GemmProblem]]:
        return () if kind.is_basic and kind.a.blocking == kind.b.blocking in BLOCKINGS else route(kind)

    return candidates


_REFERENCE: dict[type, Sequence[Route[Any]]] = {
    GemmProblem: [product.candidates, deepspeed.candidates],
    QuantizeProblem: [reference_quantize.quantizers],
    DequantizeProblem: [reference_quantize.dequantizers],
    ScatterProblem: [reference_routing.scatters],
    CombineProblem: [reference_routing.combines],
    ActivateProblem: [reference_routing.activations],
}
_SM100 = _gpu(
    "sm100",
    True,
    _beside_tcgen05(gemv.on_blackwell),
    invariant.on_mma_sync,
    transposed.on_sm100,
    tcgen05.candidates,
    narrow.stacked,
    *map(_beside_tcgen05, (narrow.on_mma_sync, dequantizing.candidates)),
)
# RTX 50, RTX PRO 6000 and DGX Spark have neither wgmma nor tensor memory.
_SM120 = _gpu(
    "sm120",
    True,
    gemv.on_blackwell,
    invariant.on_mma_sync,
    transposed.on_mma_sync,
    narrow.on_mma_sync,
    sm120.candidates,
    lambda kind: () if sm120.takes(kind) else dequantizing.candidates(kind),
)
TABLE = {
    CPU: Backend("reference", _REFERENCE),
    "sm_90a": _gpu(
        "sm90",
        False,
        gemv.candidates,
        invariant.candidates,
        transposed.candidates,
        dense.candidates,
        fp8_block.candidates,
        narrow.candidates,
        wide.candidates,
    ),
    "sm_100a": _SM100,
    "sm_103a": _SM100,
    "sm_120a": _SM120,
    "sm_121a": _SM120,
}


def _product(a: Operand, b: Operand, epilogue: Epilogue, **others: Any) -> GemmProblem:
    return GemmProblem(ANY, ANY, a, b, epilogue, **others)


def _of_the_operator() -> Iterator[GemmProblem]:
    tiles = [None, *itertools.product(TILE_SIDES, TILE_SIDES)]
    for blocking in BLOCKINGS:
        sides = itertools.product((E4M3, E5M2), (True, False)) if blocking.bits == 8 else [(E2M1, True)]
        operands = [Operand(number, blocking, k_major) for number, k_major in sides]
        for a, b, output, tile in itertools.product(operands, operands, OUTPUTS, tiles):
            if output.bits >= blocking.bits:
                yield _product(a, b, Epilogue(output, Amax.MERGED), tiling=Tiling(tile))


def _of_block_scaled_tensors() -> Iterator[GemmProblem]:
    """`gemm`, `grouped_gemm` and the layers. A fast product has all the candidates of an exact one."""
    plain = Epilogue(BF16, Amax.FRESH)
    for name, format in FORMATS.items():
        b, partners = Operand.of(format), [FORMATS[each] for each in PARTNERS[name]]
        given = [*map(Operand.of, partners), Operand(BF16), Operand(F16)]
        rounded = [Operand(number, rounded_to=each) for each in partners for number in WIDE]
        for a in given:
            for output in (*WIDE, E4M3, E5M2):
                yield _product(a, b, plain._replace(output=output), precision="fast")
            yield _product(a, b, plain._replace(activation=Activation(1)), precision="fast")
            yield _product(a, b, plain, precision="invariant")
            yield _product(a, b, plain, groups=Grouping(choices=Choices(1, 4)))
        for groups in (None, Grouping()):
            yield _product(Operand(BF16), b.transposed(), Epilogue(BF16, Amax.UNWANTED), groups=groups)
        # Experts get float32 only from their first product, where that cannot quantize.
        for a in given + [each for each in rounded if each.number != F32 or format.has_global_scale]:
            yield _product(a, b, plain, precision="fast", groups=Grouping())
        for a, output in itertools.product(given + rounded, WIDE):
            yield _product(a, b, Epilogue(output, Amax.UNWANTED), precision="fast", frugal=True)


def kinds() -> Iterator[AnyProblem]:
    """One for each that may need kernels of its own."""
    yield from _of_the_operator()
    yield from _of_block_scaled_tensors()
    for number, byte in itertools.product((BF16, F16), WeightByte):
        b = Operand(E4M3, k_major=False, deepspeed=DeepSpeed(byte, 0))
        yield _product(Operand(number), b, Epilogue(number, Amax.UNWANTED))
    for format, number in itertools.product(FORMATS.values(), WIDE):
        yield DequantizeProblem(ANY, None, format, number)
        for is_transposed, per_row in itertools.product((False, True), (False, format.has_global_scale)):
            yield QuantizeProblem(ANY, ANY, number, is_transposed, format, Rounding.UP, per_row)
        if format.element.bits == 8:
            yield QuantizeProblem(ANY, ANY, number, False, format, Rounding.UP, both_ways=True)
    yield from routing.kinds()
