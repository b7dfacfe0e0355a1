"""What a kernel learns at run time. The host fills these with integers; in a kernel they are registers.

Sizes, strides, the fp8 flavour and the cluster shape are all here, so none of them costs a compile.
"""

import math
from typing import NamedTuple, NewType

from gemm_amax_kernels.config.formats import Number, Rounding

# An `int` field is 32 bits wide in a kernel, and a `Bytes` field 64.
Bytes = NewType("Bytes", int)


class Sizes(NamedTuple):
    """In elements, also where two of them share a byte."""

    m: int
    n: int
    k: int
    l: int

    def as_one_matrix(self) -> "Sizes":
        """A grouped kernel's sizes have all rows of A, one expert's N, and E as L."""
        return Sizes(self.m, self.l * self.n, self.k, type(self.l)(1))


class Strides(NamedTuple):
    """From one contiguous line of a matrix to the next, and from one matrix of a batch to the next."""

    line: Bytes
    batch: Bytes


class Layout(NamedTuple):
    """How A or B is stored."""

    strides: Strides
    k_major: int = 1
    is_e5m2: int = 0


class Matrix(NamedTuple):
    """A or B, as a GEMM gets it. An operand that a pass has decoded has no `scales`, or one for each row."""

    elements: Bytes
    scales: Bytes
    layout: Layout


class Affine(NamedTuple):
    """C = (sum × a_rows[row]) × (a_global × b_global[column] × factor × alpha[column]) + bias[column].

    That is if `active`. An address of 0 leaves its term out, and a step of 0 gives all columns the first
    value. `a_rows` and `b_global` run on through the batches. `bias_type` is an index into `formats.OUTPUTS`.
    """

    active: int = 0
    factor: float = 1.0
    a_global: Bytes = Bytes(0)
    b_global: Bytes = Bytes(0)
    alpha: Bytes = Bytes(0)
    alpha_step: int = 0
    bias: Bytes = Bytes(0)
    bias_type: int = 0
    a_rows: Bytes = Bytes(0)
    b_step: int = 0


FUNCTIONS = ("", "relu", "relu2", "gelu", "gelu_tanh", "silu")


class Activation(NamedTuple):
    """`function` is an index into `FUNCTIONS`. The others are as in the public `Gated`."""

    function: int = 0
    is_gated: int = 0
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0


class ScaleRule(NamedTuple):
    """A `Rounding`, for one type of element."""

    offset: int
    largest_for_byte_zero: float
    infinity_byte: int

    @classmethod
    def of(cls, rounding: Rounding, element: Number) -> "ScaleRule":
        return cls(
            rounding.offset(element), rounding.largest_for_byte_zero(element), rounding.infinity_byte(element)
        )


class Target(NamedTuple):
    """Where C goes. With `scales` it is quantized: by `rule`, or as NVFP4 if there is a `bound` on it."""

    c: Bytes
    strides: Strides
    output: int  # an index into `formats.OUTPUTS`
    amax: Bytes  # may be null
    scales: Bytes = Bytes(0)
    bound: Bytes = Bytes(0)
    global_scale: Bytes = Bytes(0)
    rule: ScaleRule = ScaleRule(0, 0.0, 0)


class Finish(NamedTuple):
    """An epilogue's arguments. A plain one has no activation, and does not quantize."""

    terms: Affine
    activation: Activation
    target: Target


class Schedule(NamedTuple):
    """C is cut into cluster tiles, each of `cluster_m` × `cluster_n` CTA tiles, which `clusters` share."""

    cluster_m: int
    cluster_n: int
    clusters: int
    cluster_tiles_m: int
    cluster_tiles_n: int
    cluster_tiles: int

    @property
    def ctas(self) -> int:
        """Of a cluster."""
        return self.cluster_m * self.cluster_n
