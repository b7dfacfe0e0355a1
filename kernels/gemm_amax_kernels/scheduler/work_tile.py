"""What a scheduler hands to the main loop and to the epilogue."""

from typing import NamedTuple, Protocol

from cutlass import Int32

from gemm_amax_kernels.config.arguments import Schedule


class WorkTile(NamedTuple):
    """Some k-tiles of one tile of C. A kernel pays only for the fields that it reads."""

    batch: Int32  # of A, B and C, for TMA
    group: Int32  # the expert
    m: Int32  # the first row of A, and of C
    m_end: Int32  # of A, or of the group
    n: Int32  # the first row of B
    column: Int32  # the first of C. It is negative if the tile starts in an earlier expert's rows of B.
    scale_row: Int32  # the first of A's scales
    k_begin: Int32
    k_tiles: Int32  # 0 past the last group, where C is filled with zeros

    @classmethod
    def of(cls, batch: Int32, m: Int32, m_end: Int32, n: Int32, k_begin: Int32, k_tiles: Int32) -> "WorkTile":
        """In a product with no groups."""
        return cls(batch, Int32(0), m, m_end, n, n, m, k_begin, k_tiles)

    @classmethod
    def in_group(
        cls, group: Int32, m: Int32, m_end: Int32, n: Int32, column: Int32, k_tiles: Int32
    ) -> "WorkTile":
        return cls(Int32(0), group, m, m_end, n, column, m, Int32(0), k_tiles)

    @property
    def k_end(self) -> Int32:
        return self.k_begin + self.k_tiles


class ClusterCoord(NamedTuple):
    """A CTA's place in its cluster. Ranks run along M first."""

    rank: Int32
    m: Int32
    n: Int32
    row: Int32  # bit mask of the CTAs with the same tile of A
    column: Int32  # bit mask of the CTAs with the same tile of B


class TileShape(Protocol):
    @property
    def cta_rows(self) -> int: ...
    @property
    def tile_n(self) -> int: ...
    @property
    def tile_k(self) -> int: ...


class PersistentScheduler(Protocol):
    """A scheduler whose tiles each warp works out by itself, as in the dense and the tcgen05 kernel."""

    @property
    def schedule(self) -> Schedule:
        """Only its cluster counts here: the CTAs that share operands."""

    def cluster_coord(self) -> ClusterCoord: ...

    def cluster_tiles(self) -> tuple[Int32, Int32, Int32]:
        """As the arguments of `range`."""

    def tile(self, config: TileShape, cluster_coord: ClusterCoord, cluster_tile: Int32) -> WorkTile: ...

    def k_range(self, config: TileShape, tile: WorkTile) -> tuple[Int32, Int32]:
        """In elements. It starts a k-tile, and ends one or K."""
