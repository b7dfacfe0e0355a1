"""What is to be computed, after it has passed its checks, in the terms that every route works in.

A problem's first two fields are its sizes and its strides. The others are its kind, which decides the
routes that can serve it and the kernels that they need. No problem holds a tensor or an address.
"""

import enum
from typing import Any, NamedTuple

from gemm_amax_kernels.config.arguments import Activation, Layout, Sizes, Strides
from gemm_amax_kernels.config.formats import E5M2, Blocking, Format, Number, Rounding, WeightByte


class Operand(NamedTuple):
    """Elements of type `number`, which are plain unless they have a `blocking`.

    A plain A may be `rounded_to` a format on its way, as `quantize(per_row=True)` would.
    """

    number: Number
    blocking: Blocking | None = None
    k_major: bool = True
    rounded_to: Format | None = None

    @classmethod
    def of(cls, format: Format) -> "Operand":
        """As `quantize` stores it."""
        return cls(format.element, format.blocking)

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
    """C = sum × (a_global × b_global × factor × alpha) + bias, rounded to `output` once amax is taken."""

    output: Number
    amax: Amax
    a_global: Extent = Extent.ABSENT
    b_global: Extent = Extent.ABSENT
    has_factor: bool = False
    alpha: Extent = Extent.ABSENT
    bias: Number | None = None

    @property
    def has_terms(self) -> bool:
        return any(self[2:])


class Tiling(NamedTuple):
    """A tile and a cluster shape. As a request, None leaves one to the heuristic."""

    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None


class ProductStrides(NamedTuple):
    a: Strides
    b: Strides
    c: Strides


class Problem(NamedTuple):
    """C = A·Bᵀ for each matrix of a batch. C is N-major: an entry that wants it M-major swaps A and B."""

    sizes: Sizes
    strides: ProductStrides
    a: Operand
    b: Operand
    epilogue: Epilogue
    fast: bool = False
    frugal: bool = False  # whether the workspace must stay bounded, however large B is
    tiling: Tiling = Tiling()
    m_is_a_bound: bool = False  # M then follows the `Buffers` in each call: see `heuristics.bound_of_rows`

    @property
    def blocking(self) -> Blocking:
        """B's, which is never plain."""
        assert self.b.blocking
        return self.b.blocking

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.a.layout(self.strides.a), self.b.layout(self.strides.b)


class Buffers(NamedTuple):
    """What the plan of a `Problem` runs on: tensors, or their slots. The factor is the plan's number.

    Scales are blocked, matrix by matrix. The last four are contiguous, and float32 but for the bias. A
    global scale has one value, or one for each row of each matrix.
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


class GroupedProblem(NamedTuple):
    """`grouped_gemm`. M counts all rows of A, and L the experts. It runs on `Buffers` and `GroupedBuffers`.

    A, B and C are each one matrix, with no stride between experts. The bias has a row for each. With an
    `out_format`, the epilogue's output is its element.
    """

    sizes: Sizes
    strides: ProductStrides
    a: Operand
    b: Operand
    epilogue: Epilogue
    activation: Activation
    out_format: Format | None
    fast: bool
    has_ends: bool  # or else it is a `gemm`, with one expert
    follows_a_product: bool = False  # with ends, and all but A was written before that one


class GroupedBuffers(NamedTuple):
    """All but `ends` are for a block-scaled C."""

    ends: Any
    sfc: Any
    c_global: Any
    bound: Any


class GroupwiseProblem(NamedTuple):
    """`matmul_fp8`. It runs on (c, a, weight, scales), all contiguous, with A's rows padded to 16 bytes."""

    sizes: Sizes
    strides: ProductStrides
    number: Number  # of A and C
    byte: WeightByte
    group: int


class QuantizeProblem(NamedTuple):
    """It runs on (values, amax, elements, scales, global scale). Transposed values are not K-major.

    With `per_row`, amax and the global scale are contiguous, with one value for each row.
    """

    sizes: tuple[int, int, int]  # all rows, K, and the rows of one matrix
    strides: Strides
    number: Number
    transposed: bool
    format: Format
    rounding: Rounding
    per_row: bool = False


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


class CombineProblem(NamedTuple):
    """The way back. It runs on (rows, positions, weights, sums), all contiguous."""

    sizes: tuple[int, int, int]  # tokens, the choices of each, and the bytes of a row
    strides: None
    rows: Number
    weight: Number
    output: Number
    follows_a_product: bool = False  # with ends, and all but the rows was written before that


AnyProblem = (
    Problem
    | GroupedProblem
    | GroupwiseProblem
    | QuantizeProblem
    | DequantizeProblem
    | ScatterProblem
    | CombineProblem
)
