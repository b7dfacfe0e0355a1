"""A product's buffers as the slots of a native plan, and the launch arguments that are made of them."""

import functools

from api_base import launches
from gemm_amax._core.problem import Amax, Buffers, Epilogue, Extent, GemmProblem
from gemm_amax_kernels.config.arguments import Affine, Bytes, Finish, Matrix, ScaleRule, Sizes, Target
from gemm_amax_kernels.config.formats import K_GRANULE, OUTPUTS, Rounding
from gemm_amax_kernels.config.narrow import LANE_COLUMNS

AT = Buffers(*launches.addresses(len(Buffers._fields)))
NULL = Bytes(0)
LARGEST_COUNT = 2**30  # of rows and of tiles, in a kernel with a fused epilogue. It adds to them in 31 bits.


def sizes(problem: GemmProblem) -> Sizes:
    if not problem.m_is_a_bound:
        return problem.sizes
    return problem.sizes._replace(m=AT.rows if problem.groups else AT.ends)


def amax(epilogue: Epilogue) -> Bytes:
    return AT.amax if epilogue.amax else NULL


def amax_to_prepare(epilogue: Epilogue) -> tuple[int, int]:
    """For a first launch that calls `amax.prepare`: the word, and whether to clear it."""
    return amax(epilogue), int(epilogue.amax == Amax.FRESH)


def amax_to_clear(epilogue: Epilogue) -> int:
    """For a plan that has no such launch."""
    return AT.amax if epilogue.amax == Amax.FRESH else NULL


@functools.cache
def affine(epilogue: Epilogue) -> Affine:
    if not epilogue.is_affine:
        return Affine()
    return Affine(
        1,
        launches.NUMBER,
        AT.a_global if epilogue.a_global == Extent.ONE else NULL,
        AT.b_global if epilogue.b_global else NULL,
        AT.alpha if epilogue.alpha else NULL,
        int(epilogue.alpha == Extent.EACH_ROW),
        AT.bias if epilogue.bias else NULL,
        OUTPUTS.index(epilogue.bias) if epilogue.bias else 0,
        AT.a_global if epilogue.a_global == Extent.EACH_ROW else NULL,
        int(epilogue.b_global == Extent.EACH_ROW),
    )


def from_column(whole: Finish, column: int) -> Finish:
    """For a launch that computes one matrix from this column on, with no gate and no scales of C."""
    terms, activation, target = whole
    bias_bytes = OUTPUTS[terms.bias_type].bits // 8 if terms.bias else 0
    terms = terms._replace(
        b_global=Bytes(terms.b_global + 4 * terms.b_step * column),
        alpha=Bytes(terms.alpha + 4 * terms.alpha_step * column),
        bias=Bytes(terms.bias + bias_bytes * column),
    )
    return Finish(
        terms, activation, target._replace(c=Bytes(target.c + column * OUTPUTS[target.output].bits // 8))
    )


def can_fuse(problem: GemmProblem) -> bool:
    """Whether a row of C is made of what the fused epilogue stores at once: a lane's columns, or a block."""
    granule = (K_GRANULE if problem.epilogue.format else LANE_COLUMNS) << problem.epilogue.activation.is_gated
    return problem.sizes.n % granule == 0 and max(problem.sizes) <= LARGEST_COUNT


def weights(problem: GemmProblem) -> Matrix:
    """B, as it is stored."""
    return Matrix(AT.b, AT.sfb, problem.layouts[1])


def finish(problem: GemmProblem, terms: Affine) -> Finish:
    epilogue, format = problem.epilogue, problem.epilogue.format
    target = Target(AT.c, problem.strides.c, OUTPUTS.index(epilogue.output), amax(epilogue))
    if format:
        target = target._replace(scales=AT.sfc, rule=ScaleRule.of(Rounding.UP, format.element))
        if format.has_global_scale:
            target = target._replace(bound=AT.c_bound, global_scale=AT.c_global)
    return Finish(terms, epilogue.activation, target)
