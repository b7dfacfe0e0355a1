"""What is to be computed, after it has passed its checks, in the terms that every route works in.

A problem's first two fields are its sizes and its strides. The others are its kind, which decides the
candidates that can compute it. No problem holds a tensor or an address.
"""

import enum
from typing import Any, NamedTuple

from gemm_amax_kernels.config.arguments import Activation, Layout, Sizes, Strides
from gemm_amax_kernels.config.formats import (
    BF16,
    E5M2,
    F32,
    WIDE,
    Blocking,
    Format,
    Number,
    Rounding,
    WeightByte,
)

ANY: Any = None  # the sizes and the strides of a problem that stands for its kind


class DeepSpeed(NamedTuple):
    """`matmul_fp8`'s format: a (K, N) weight, with a float32 scale for each `run` of consecutive bytes."""

    byte: WeightByte
    run: int


class Operand(NamedTuple):
    """Elements of type `number`, which are plain unless they have a `blocking` or are in DeepSpeed's format.

    A plain A may be `rounded_to` a format on its way, as `quantize(per_row=True)` would. A B that
    `is_transposed` is a stored weight in the backward pass: it is N-major, and its blocks run along N too.
    """

    number: Number
    blocking: Blocking | None = None
    k_major: bool = True
    rounded_to: Format | None = None
    deepspeed: DeepSpeed | None = None
    is_transposed: bool = False

    @classmethod
    def of(cls, format: Format) -> "Operand":
        """As `quantize` stores it."""
        return cls(format.element, format.blocking)

    def transposed(self) -> "Operand":
        return self._replace(k_major=False, is_transposed=True)

    def layout(self, strides: Strides) -> Layout:
        """As a kernel learns it."""
        return Layout(strides, int(self.k_major), int(self.number == E5M2))


class Amax(enum.IntEnum):
    UNWANTED = 0
    FRESH = 1  # whatever the word held is overwritten
    MERGED = 2


class Extent(enum.IntEnum):
    """How many values a factor has."""

    ABSENT = 0
    ONE = 1
    EACH_ROW = 2  # of its operand. A row of B is a column of C.
    EACH_EXPERT = 3


class Epilogue(NamedTuple):
    """C = activation(sum × (a_global × b_global × factor × alpha) + bias).

    Once amax is taken, C is rounded to `output`, which is the element of C's `format` if it has one.
    """

    output: Number
    amax: Amax
    a_global: Extent = Extent.ABSENT
    b_global: Extent = Extent.ABSENT
    has_factor: bool = False
    alpha: Extent = Extent.ABSENT
    bias: Number | None = None
    activation: Activation = Activation()
    format: Format | None = None

    @property
    def is_affine(self) -> bool:
        """Whether any factor or a bias applies."""
        return bool(self.a_global or self.b_global or self.has_factor or self.alpha or self.bias)

    @property
    def is_fused(self) -> bool:
        """Whether it activates or quantizes, which only some kernels can."""
        return bool(self.activation.function or self.format)


class Choices(NamedTuple):
    """The router's, as they come. Each is a row of the product, and its expert stands in place of the ends.

    With no `weight`, A has a row for each token. With the type of the routing weights, C has their sums.
    """

    of_a_token: int
    index_bytes: int
    weight: Number | None = None


class Grouping(NamedTuple):
    """The rows of A are sorted into L groups, whose ends only the device knows, and each has its own B.

    A, B and C are then each one matrix, and the bias has a row for each group.
    """

    follows_a_product: bool = False  # which is grouped too, and all but A was written before that one
    choices: Choices | None = None  # if the rows are not sorted


class Tiling(NamedTuple):
    """A tile and a cluster shape. As a request, None leaves one to the heuristic."""

    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None


class ProductStrides(NamedTuple):
    a: Strides
    b: Strides
    c: Strides


class GemmProblem(NamedTuple):
    """C = A·Bᵀ, for each of L matrices or groups. C is N-major: an entry swaps A and B for an M-major one."""

    sizes: Sizes
    strides: ProductStrides
    a: Operand
    b: Operand
    epilogue: Epilogue
    precision: str = "exact"
    frugal: bool = False  # whether the workspace must stay bounded, however large B is
    groups: Grouping | None = None
    tiling: Tiling = Tiling()
    m_is_a_bound: bool = False  # each call then gives its own M, which takes as many tiles

    @property
    def blocking(self) -> Blocking:
        """Of a block-scaled B."""
        assert self.b.blocking
        return self.b.blocking

    @property
    def fast(self) -> bool:
        return self.precision == "fast"

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.a.layout(self.strides.a), self.b.layout(self.strides.b)

    @property
    def is_basic(self) -> bool:
        """With no groups, no activation and a plain C. Every device has a route for such a problem."""
        return not (self.groups or self.epilogue.is_fused)


class Buffers(NamedTuple):
    """What the plan of a `GemmProblem` runs on: tensors, or their slots. The factor is the plan's number.

    Block scales are blocked, matrix by matrix. All from `a_global` on are contiguous. A global scale is
    float32, with one value, or one for each group or each row of each matrix.
    """

    c: Any
    amax: Any
    a: Any
    b: Any
    sfa: Any
    sfb: Any
    a_global: Any = None
    b_global: Any = None
    alpha: Any = None
    bias: Any = None
    ends: Any = None  # of the groups. With none, M is given here if the problem has only a bound on it.
    c_bound: Any = None  # This and the next two are for a block-scaled C.
    sfc: Any = None
    c_global: Any = None
    routing_weights: Any = None
    rows: Any = None  # M, if a problem with groups has only a bound on it


class QuantizeProblem(NamedTuple):
    """It runs on (values, amax, elements, scales, global scale). Transposed values are not K-major.

    With `per_row`, amax and the global scale are contiguous, with one value for each row. `both_ways` is for
    a GPU, and runs on (values, elements, scales, and those two of the transpose).
    """

    sizes: tuple[int, int, int]  # all rows, K, and the rows of one matrix
    strides: Strides
    number: Number
    transposed: bool
    format: Format
    rounding: Rounding
    per_row: bool = False
    rows_per_scale: int = 1  # or an atom's, counted through all matrices
    both_ways: bool = False


class DequantizeProblem(NamedTuple):
    """It runs on (elements, scales, global scale, values), all contiguous."""

    sizes: tuple[int, int]  # all rows, and K with its padding
    strides: None
    format: Format
    number: Number
    per_row: bool = False  # whether the global scale has one value for each row


class ScatterProblem(NamedTuple):
    """Tokens to rows, sorted by expert. It runs on (x, index, rows, ends, positions), all contiguous."""

    sizes: tuple[int, int, int, int]  # tokens, the choices of each, the bytes of a row, and experts
    strides: None
    index_bytes: int
    has_a_bound: bool = False  # on the tokens. Each call then gives their count, and that of the choices.


class CombineProblem(NamedTuple):
    """The way back. It runs on (rows, positions, weights, sums), all contiguous."""

    sizes: tuple[int, int, int]  # tokens, the choices of each, and the bytes of a row
    strides: None
    rows: Number
    weight: Number
    output: Number
    follows_a_product: bool = False  # with ends, and all but the rows was written before that
    has_a_bound: bool = False  # on the tokens. Each call then gives their count.


class ActivateProblem(NamedTuple):
    """An activation on sorted rows. It runs on (values, positions, weights, results), all contiguous.

    Backward, the results' gradient is in their place, and those of the values and the weights follow.
    """

    sizes: tuple[int, int]  # choices, and the bytes of a row of the values
    strides: None
    values: Number
    results: Number
    is_backward: bool
    weight: Number = F32
    activation: Activation = Activation()


ACTIVATED_TYPES = ((BF16, BF16), *((F32, results) for results in WIDE))  # of its values and its results
AnyProblem = (
    GemmProblem | QuantizeProblem | DequantizeProblem | ScatterProblem | CombineProblem | ActivateProblem
)
