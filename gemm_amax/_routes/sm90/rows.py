"""The pass that rewrites an operand's rows, as a launch of the streaming, the wide or the folding route."""

import functools
from typing import NamedTuple

from api_base.launches import WORKSPACE, Launch
from gemm_amax._core.problem import Operand, Problem
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT, NULL
from gemm_amax_kernels.config.arguments import Affine, Bytes, Strides
from gemm_amax_kernels.config.formats import BF16, FORMATS, WIDE, Format, Number, ceil_div
from gemm_amax_kernels.config.passes import NO_TILES
from gemm_amax_kernels.config.rows import RowsArguments, RowsConfig, RowsOutput

LARGEST_COUNT = 2**31 - 1  # of rows, each of which may have a CTA
_LINE_BYTES = 128  # of L2
# Folding would cost e5m2 the range it was chosen for, and NVFP4's scales are no powers of two.
FOLDABLE = (FORMATS["mxfp8"], FORMATS["mxfp4"])


class Tokens(NamedTuple):
    """Where a main loop finds them, after the `launches` that put them there.

    `terms` are the epilogue's, with any scales of the tokens. Rewritten tokens are at the start of the
    workspace, and what follows `workspace_bytes` starts a line of L2.
    """

    launches: list[Launch]
    address: int
    strides: Strides
    terms: Affine
    workspace_bytes: int


def stored(formats: tuple[Format, ...]) -> list[Operand]:
    """These are K-major, like all that the pass reads."""
    return [Operand.of(format) for format in formats]


def sources(formats: tuple[Format, ...]) -> list[Operand]:
    return [*stored(formats), *(Operand(number, rounded_to=format) for format in formats for number in WIDE)]


@functools.cache
def config(source: Operand, operand: Number = BF16) -> RowsConfig:
    return RowsConfig(source.blocking or source.number, source.rounded_to, operand)


def rewrite(problem: Problem, order: int, operand: Number = BF16, sm_count: int | None = None) -> Tokens:
    """The pass over A. With no `sm_count` it leaves room on its SMs for the next kernel to start."""
    m, _, k, l = problem.sizes
    kernel, terms = config(problem.a, operand), slots.terms(problem.epilogue)
    line, a_rows = kernel.line_bytes(k), terms.a_rows
    size, scales = l * m * line, NULL
    if kernel.makes_scales:
        size, scales = size + ceil_div(4 * l * m, _LINE_BYTES) * _LINE_BYTES, WORKSPACE + size
        terms = terms._replace(active=1, a_rows=scales)
    layout, target = problem.a.layout(problem.strides.a), RowsOutput(WORKSPACE, scales, order)
    job = RowsArguments(AT.a, AT.sfa, a_rows, slots.sizes(problem), layout, target)
    launch = (
        kernel,
        job,
        *slots.amax_to_prepare(problem.epilogue),
        kernel.spread(l * m, k, sm_count),
        NO_TILES,
    )
    return Tokens([launch], WORKSPACE, Strides(Bytes(line), Bytes(m * line)), terms, size)
