"""How a tcgen05 kernel tells its loader and its issuer what to do. Each works the same jobs out by itself."""

from typing import NamedTuple, Protocol

from cutlass import Int32

from gemm_amax_kernels.config.arguments import Schedule
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS, MainLoop
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.static import Seat, Tile


class Job(NamedTuple):
    """One accumulator's worth. `first_k` starts a stage, and `end_k` ends one or is K."""

    tile: Tile
    scale_row: Int32  # of A
    first_k: Int32
    end_k: Int32


class Walk(Protocol):
    @property
    def schedule(self) -> Schedule:
        """Only its cluster counts here: the CTAs that share operands."""

    def seat(self) -> Seat: ...

    def patches(self) -> tuple[Int32, Int32, Int32]:
        """As the arguments of `range`."""

    def job(self, config: MainLoop, seat: Seat, patch: Int32) -> Job: ...


class DenseWalk(NamedTuple):
    schedule: Schedule
    k: Int32

    def seat(self) -> Seat:
        return scheduler.find_seat(self.schedule)

    def patches(self) -> tuple[Int32, Int32, Int32]:
        return scheduler.first_patch(), self.schedule.patches, self.schedule.clusters

    def job(self, config: MainLoop, seat: Seat, patch: Int32) -> Job:
        tile = scheduler.find_tile(self.schedule, seat, patch, CTA_ROWS, config.tile_n)
        return Job(tile, tile.row, Int32(0), self.k)
