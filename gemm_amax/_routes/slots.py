"""A product's buffers as the slots of a native plan, and the launch arguments that are made of them."""

import functools

from api_base import launches
from gemm_amax._core.problem import Amax, Buffers, Epilogue, Extent, Problem
from gemm_amax_kernels.config.arguments import Affine, Bytes, Sizes
from gemm_amax_kernels.config.formats import OUTPUTS

*_BUFFERS, _ROWS = launches.addresses(len(Buffers._fields) + 1)
AT = Buffers(*_BUFFERS)
NULL = Bytes(0)
NO_TERMS = Affine()


def sizes(problem: Problem) -> Sizes:
    return problem.sizes._replace(m=_ROWS) if problem.m_is_a_bound else problem.sizes


def amax(epilogue: Epilogue) -> int:
    return AT.amax if epilogue.amax else NULL


def amax_to_prepare(epilogue: Epilogue) -> tuple[int, int]:
    """For a first launch that calls `amax.prepare`: the word, and whether to clear it."""
    return amax(epilogue), int(epilogue.amax == Amax.FRESH)


@functools.cache
def terms(epilogue: Epilogue) -> Affine:
    if not epilogue.has_terms:
        return NO_TERMS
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


def from_column(terms: Affine, column: int) -> Affine:
    """For a launch that computes one matrix from this column on."""
    bias_bytes = OUTPUTS[terms.bias_type].bits // 8 if terms.bias else 0
    return terms._replace(
        b_global=Bytes(terms.b_global + 4 * terms.b_step * column),
        alpha=Bytes(terms.alpha + 4 * terms.alpha_step * column),
        bias=Bytes(terms.bias + bias_bytes * column),
    )
