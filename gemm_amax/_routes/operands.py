"""Which operands the decoding main loops take, and the passes that bring A into the form that each wants."""

from typing import NamedTuple

from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch
from api_base.tensors import ALIGNMENT
from gemm_amax._core import cost
from gemm_amax._core.problem import GemmProblem, Operand
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT, NULL
from gemm_amax_kernels.config.arguments import Affine, Bytes, Layout, Matrix, Strides
from gemm_amax_kernels.config.formats import BF16, E4M3, F16, FORMATS, FP8_BLOCK, WIDE, Number, ceil_div
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.passes import NO_TILES, TokensConfig
from gemm_amax_kernels.config.rows import NATURAL_ORDER, RowsArguments, RowsConfig, RowsOutput
from gemm_amax_kernels.config.schedulers import Work
from gemm_amax_kernels.config.weights import TILE_K, Fp8BlockWeights, ScaledWeights
from gemm_amax_kernels.config.wide import WideConfig

IN_PLACE = Operand(BF16)  # The narrow and the dense kernel can take it where it lies.
LARGEST_COUNT = 2**31 - 1  # of rows, each of which may have a CTA
_LARGEST_REORDERING = 2**35  # in bytes: that pass has a thread for each 16, and counts them in 31 bits
_LINE_BYTES = 128  # of L2
# By the MMA's type. Folding would cost e5m2 the range it was chosen for, and NVFP4's scales are no powers
# of two.
_FORMATS = {
    BF16: tuple(each for each in FORMATS.values() if each.blocking != FP8_BLOCK),
    E4M3: (FORMATS["mxfp8"], FORMATS["mxfp4"]),
}


class Tokens(NamedTuple):
    """Where a main loop finds A, after the `launches` that put it there.

    `affine` is the epilogue's, with any scales of the rows. A rewritten A is at the start of the workspace,
    and what follows `workspace_bytes` starts a line of L2.
    """

    launches: list[Launch]
    address: int
    strides: Strides
    affine: Affine
    workspace_bytes: int
    scales: Bytes = NULL  # of blocks, if the main loop has to apply them

    @property
    def matrix(self) -> Matrix:
        return Matrix(Bytes(self.address), self.scales, Layout(self.strides))

    def terms(self, problem: GemmProblem) -> Affine:
        """For a fused epilogue of the narrow or wide loop. It applies the rows' scales even if not active."""
        return self.affine._replace(active=int(problem.epilogue.is_affine))


def is_plain(a: Operand) -> bool:
    """Whether an MMA can take its values as they are."""
    return a in (IN_PLACE, Operand(F16))


def exact_type(kind: GemmProblem) -> Number:
    """Of the MMAs. A pass makes bfloat16 of any A that is not plain, or float16 of bare elements."""
    if kind.a.blocking == FP8_BLOCK:
        return F16
    return kind.a.number if is_plain(kind.a) else BF16


def mma_types(kind: GemmProblem) -> list[Number]:
    """Those into which the pass over rows can bring A, and a main loop B. E4M3 takes `fast`."""

    def takes(mma: Number) -> bool:
        stored = [Operand.of(format) for format in _FORMATS[mma]]
        is_rounded = kind.a.number in WIDE and kind.a.rounded_to in _FORMATS[mma]
        return kind.b in stored and (kind.a in stored or is_rounded or (is_plain(kind.a) and mma == BF16))

    if kind.b.blocking == FP8_BLOCK:
        return [exact_type(kind)] * is_plain(kind.a)
    return [exact_type(kind)] * takes(BF16) + [E4M3] * (kind.fast and takes(E4M3))


def weights(kind: GemmProblem) -> ScaledWeights:
    return Fp8BlockWeights() if kind.blocking == FP8_BLOCK else ScaledWeights(kind.blocking, kind.b.number)


def weight_bytes(problem: GemmProblem) -> int:
    """Of one matrix's elements."""
    return problem.sizes.n * problem.sizes.k * problem.b.number.bits // 8


def fits_deepspeed(problem: GemmProblem) -> bool:
    """Its decoders count the weight's bytes in sixteens, with 32 bits."""
    return problem.sizes.n % ALIGNMENT == 0 and weight_bytes(problem) < 2**35


def rewriting(problem: GemmProblem, rows: int, mma: Number) -> cost.Effort:
    """A pass over so many rows of A."""
    return cost.of_a_pass(rows * problem.sizes.k * (problem.a.number.bits + mma.bits) / 8)


def in_place(problem: GemmProblem) -> Tokens:
    return Tokens([], AT.a, problem.strides.a, slots.affine(problem.epilogue), 0)


def as_stored(problem: GemmProblem, gemm: KernelConfig, work: Work) -> Launch:
    """The launch of a GEMM that needs no pass over either operand."""
    a, finish = (
        Matrix(AT.a, AT.sfa, problem.layouts[0]),
        slots.finish(problem, slots.affine(problem.epilogue)),
    )
    return gemm, a, slots.weights(problem), finish, slots.sizes(problem), work


def rows_pass(source: Operand, mma: Number) -> RowsConfig:
    return RowsConfig(source.blocking or source.number, source.rounded_to, mma)


def by_rows(problem: GemmProblem, kernel: RowsConfig, order: int, sm_count: int | None) -> Tokens:
    """With no `sm_count` the pass leaves room on its SMs for the next kernel to start."""
    m, _, k, l = problem.sizes
    affine, line = slots.affine(problem.epilogue), kernel.line_bytes(k)
    size, scales, a_rows = l * m * line, NULL, affine.a_rows
    if kernel.makes_scales:
        size, scales = size + ceil_div(4 * l * m, _LINE_BYTES) * _LINE_BYTES, WORKSPACE + size
        affine = affine._replace(active=1, a_rows=scales)
    layout, target = problem.a.layout(problem.strides.a), RowsOutput(WORKSPACE, scales, order)
    source = RowsArguments(AT.a, AT.sfa, a_rows, slots.sizes(problem), layout, target)
    spread = kernel.spread(l * m, k, sm_count)
    launch = (kernel, source, *slots.amax_to_prepare(problem.epilogue), spread, NO_TILES)
    return Tokens([launch], WORKSPACE, Strides(Bytes(line), Bytes(m * line)), affine, size)


def wide_pass(kind: GemmProblem, mma: Number) -> RowsConfig | None:
    return None if is_plain(kind.a) else rows_pass(kind.a, mma)


def narrow_pass(kind: GemmProblem, order: int | None = None) -> RowsConfig | TokensConfig:
    """The reordering pass spreads even one row over many SMs, but it cannot quantize."""
    if kind.a.rounded_to:
        return rows_pass(kind.a, BF16)
    return TokensConfig(kind.a.blocking or kind.a.number, kind.blocking.bits if order is None else order)


def rewritten(
    problem: GemmProblem, kernel: KernelConfig | None, order: int, sm_count: int | None = None
) -> Tokens:
    """A after that pass, if any. The last two arguments are for `by_rows`."""
    if kernel is None:
        return in_place(problem)
    if isinstance(kernel, RowsConfig):
        return by_rows(problem, kernel, order, sm_count)
    sizes, epilogue, line = problem.sizes, problem.epilogue, reordered_line(problem)
    buffers = (AT.a, AT.sfa, WORKSPACE, *slots.amax_to_prepare(epilogue))
    launch = (kernel, *buffers, slots.sizes(problem), problem.a.layout(problem.strides.a), NO_TILES)
    strides = Strides(line, Bytes(sizes.m * line))
    scales = AT.sfa if problem.a.blocking == FP8_BLOCK else NULL
    return Tokens([launch], WORKSPACE, strides, slots.affine(epilogue), sizes.l * strides.batch, scales)


def order_for(gemm: NarrowConfig | WideConfig) -> int:
    """Of K. All but the widest exact loops decode a block to a lane."""
    is_natural = isinstance(gemm, WideConfig) and not (gemm.is_fast or gemm.reordered)
    return NATURAL_ORDER if is_natural else gemm.weights.bits


def reordered_line(problem: GemmProblem) -> Bytes:
    return Bytes(2 * ceil_div(problem.sizes.k, TILE_K) * TILE_K)


def can_reorder(problem: GemmProblem, rows: int) -> bool:
    return rows * reordered_line(problem) <= _LARGEST_REORDERING
