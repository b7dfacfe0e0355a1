"""What is fixed when the pass over whole rows is compiled, and what it learns at run time."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.arguments import Bytes, Layout, Sizes
from gemm_amax_kernels.config.formats import BF16, E4M3, Blocking, Format, Number, ceil_div
from gemm_amax_kernels.config.weights import TILE_K

VECTOR = 16  # values to a thread at a time
MAX_THREADS = 1024
NATURAL_ORDER = 0
LEAST_SHARED_BYTES = 4 * MAX_THREADS // 32  # a word for each warp
_SHARED_KILOBYTES, _MAX_CTAS = 228, 32  # of an SM
_SHARING_THREADS, _CTAS_TO_FILL_AN_SM = 256, 8


class RowsOutput(NamedTuple):
    """Contiguous rows, and a float32 scale for each unless `scales` is null.

    `order` is natural, or the bits of the weights that a kernel will decode a block to a lane.
    """

    tokens: Bytes
    scales: Bytes
    order: int


class RowsArguments(NamedTuple):
    """A K-major operand whose K is a multiple of 16. Any `row_scales` go into those that the pass makes."""

    values: Bytes
    block_scales: Bytes
    row_scales: Bytes
    sizes: Sizes
    layout: Layout
    output: RowsOutput


class Spread(NamedTuple):
    """How rows are dealt to CTAs."""

    row_threads: int
    cta_rows: int
    shared_bytes: int


@dataclass(frozen=True)
class RowsConfig:
    """A block-scaled `source`, or a plain one that is first `rounded_to` a format."""

    source: Blocking | Number
    rounded_to: Format | None = None
    operand: Number = BF16
    lists_tiles: bool = False

    module: ClassVar[str] = "gemm_amax_kernels.passes.rows"

    @property
    def name(self) -> str:
        via = f"_via_{self.rounded_to.name}" if self.rounded_to else ""
        return f"rows_{self.source.name}{via}_to_{self.operand.name}" + "_and_tiles" * self.lists_tiles

    @property
    def blocking(self) -> Blocking:
        blocking = self.rounded_to.blocking if self.rounded_to else self.source
        assert isinstance(blocking, Blocking)
        return blocking

    @property
    def plain(self) -> Number:
        assert isinstance(self.source, Number)
        return self.source

    @property
    def makes_scales(self) -> bool:
        return self.operand == E4M3 or bool(self.rounded_to and self.rounded_to.has_global_scale)

    @property
    def held_vectors(self) -> int:
        """A thread keeps so many in registers while the CTA finds the row's largest value."""
        return 2 if self.rounded_to else 4

    def spread(self, rows: int, k: int, sm_count: int | None) -> Spread:
        """With no `sm_count` it leaves room on its SMs for the next kernel to start.

        Short rows share a CTA if they are many, or the rate at which CTAs start would be the limit.
        """
        threads = min(32 * ceil_div(k, 32 * VECTOR * self.held_vectors), MAX_THREADS)
        if sm_count is None:
            return Spread(threads, 1, LEAST_SHARED_BYTES)
        together = max(min(_SHARING_THREADS // threads, rows // (_CTAS_TO_FILL_AN_SM * sm_count)), 1)
        return Spread(threads, together, _share_of_an_sm(ceil_div(rows, together), sm_count))

    def line_bytes(self, k: int) -> int:
        return ceil_div(k, TILE_K) * TILE_K * self.operand.bits // 8


def _share_of_an_sm(all_ctas: int, sm_count: int) -> int:
    """Shared memory for a CTA to ask for, so that no SM takes more than its share of the rows.

    The pass starts while the kernel before it is ending, and would crowd onto the first few SMs to be free.
    """
    ctas = min(ceil_div(all_ctas, sm_count), _MAX_CTAS)
    return (_SHARED_KILOBYTES // ctas - 1) * 1024  # the system takes one for each CTA
