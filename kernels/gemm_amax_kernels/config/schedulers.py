"""What each scheduler learns at run time: how the product is cut into work tiles, and who takes them."""

from enum import Enum
from typing import NamedTuple

from gemm_amax_kernels.config.arguments import Bytes, Schedule
from gemm_amax_kernels.config.formats import ceil_div

ENTRY_BYTES = 16  # in the table of a grouped product's tiles
FLAG_BYTES = 8
SHARING_WARPS = 8  # of a CTA under stream-K, each with 16 rows of sums
_LINE_BYTES = 128  # of L2


class SplitKWork(NamedTuple):
    splits: int
    group: int = 0  # of `DeepSpeedWeights`


class Shares(NamedTuple):
    """Who computes what. A cluster tile is the tiles of a cluster's CTAs, and has `k_tiles` k-tiles along K.

    The first `whole` cluster tiles go round all `clusters`. The k-tiles of the others are laid end to end,
    and each `members` of the first `sharers` takes `span` of them. In a gang each has `share` k-tiles, the
    first `longer` have one more, and the last has all that is left: it can work on while the others write.
    """

    clusters: int
    down: int
    across: int
    k_tiles: int
    whole: int
    sharers: int
    members: int
    span: int
    share: int
    longer: int
    band: int


class StreamKWork(NamedTuple):
    """`partials` has `partial_bytes` for each CTA of a sharer."""

    token_bytes: int  # of a row
    partials: Bytes
    shares: Shares
    chunks: int = 1  # of K, in a kernel that is `chunked`


class StaticStreamKWork(NamedTuple):
    """Stream-K over the tiles of a `schedule`. For a fresh amax, `cleared` has a flag for each CTA."""

    schedule: Schedule
    shares: Shares
    partials: Bytes
    cleared: Bytes


def warp_partial_bytes(width: int) -> int:
    """A warp's float32 sums, and a line of its own for their flag."""
    return 4 * 16 * width + _LINE_BYTES


def partial_bytes(width: int) -> int:
    return SHARING_WARPS * warp_partial_bytes(width)


class Groups(NamedTuple):
    """What the table is made from, besides the groups' ends."""

    experts: int
    rows: int
    tile_lines: int

    @property
    def most_tiles(self) -> int:
        """Each group, and the rows past the last, can end in a tile with one line."""
        spare = min(self.rows, self.experts + 1) * (self.tile_lines - 1)
        return ceil_div(self.rows + spare + 1, self.tile_lines) - 1

    @property
    def table_bytes(self) -> int:
        return (1 + self.most_tiles) * ENTRY_BYTES


class Pitches(NamedTuple):
    """From one expert's terms to the next's, or 0."""

    b_global: Bytes = Bytes(0)
    bias: Bytes = Bytes(0)


class GroupedWork(NamedTuple):
    """A CTA that makes its own table gets the groups' ends in its place, and `claims`, which may be null."""

    table: Bytes
    ctas: int
    across: int  # the most tiles of weights that an expert's rows can touch
    token_bytes: int  # of a line
    pitches: Pitches
    claims: Bytes = Bytes(0)
    follows_a_product: int = 0


class StaticGroupedWork(NamedTuple):
    """A's scales are realigned to the table's tiles, and have `scale_rows`."""

    table: Bytes
    scale_rows: int
    pitches: Pitches
    schedule: Schedule


class SlicedKWork(NamedTuple):
    slices: int  # of K, with a warp for each


class SortedWork(NamedTuple):
    """With null `ends`, the first expert has every row."""

    slices: int
    ends: Bytes
    pitches: Pitches
    follows_a_product: int


class ChosenWork(NamedTuple):
    """M counts the router's choices. A row of C is the sum of `addends` of them, under any `weights`."""

    slices: int
    indices: Bytes
    index_bytes: int
    choices_to_a_row: int  # of A
    addends: int
    weights: Bytes
    weight_type: int  # an index into `formats.WIDE`
    pitches: Pitches
    follows_a_product: int


class Scheduler(Enum):
    """Each with the type of its `work`."""

    STATIC = Schedule
    SPLIT_K = SplitKWork
    STREAM_K = StreamKWork
    STATIC_STREAM_K = StaticStreamKWork
    GROUPED = GroupedWork
    STATIC_GROUPED = StaticGroupedWork
    SLICED_K = SlicedKWork
    SORTED = SortedWork
    CHOSEN = ChosenWork


Work = Schedule | SplitKWork | StreamKWork | StaticStreamKWork | GroupedWork | StaticGroupedWork
