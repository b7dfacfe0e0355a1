"""The route of SM120's block-scaled tensor cores. It has not been timed, so rules say when it is taken."""

from collections.abc import Iterator
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.cost import Cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import GemmProblem
from gemm_amax._core.route import LIBRARY, UNRIVALLED, Candidate
from gemm_amax._routes import grouped, operands, slots, static
from gemm_amax_kernels.config.arguments import Schedule
from gemm_amax_kernels.config.formats import BLOCKINGS, MXFP4, MXFP8, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.passes import TableConfig
from gemm_amax_kernels.config.schedulers import Groups, Scheduler, StaticGroupedWork
from gemm_amax_kernels.config.sm120 import Sm120Config

# These MMAs have two to eight times bfloat16's rate, so a tile's 128 rows cost what 64 to 16 decoded ones do.
# More rows than this are then worth a tile, unless most SMs would have none: K is never split.
FEW_ROWS = 32
_ALONE = (1, 1)  # the cluster


def takes(kind: GemmProblem) -> bool:
    a, b = kind.a, kind.b
    is_native = a.blocking == b.blocking in BLOCKINGS or (a.blocking, b.blocking) == (MXFP8, MXFP4)
    return is_native and a.k_major and b.k_major


def candidates(kind: GemmProblem, emulates: bool = False) -> Iterator[Candidate[GemmProblem]]:
    """Only the grouped kernel has the fused epilogue, so it also takes a product with no groups."""
    if not (kind.a.blocking and takes(kind)):
        return
    scheduler, epilogue = (
        (Scheduler.STATIC, Epilogue.PLAIN) if kind.is_basic else (Scheduler.STATIC_GROUPED, Epilogue.FUSED)
    )
    gemm = Sm120Config(
        a=kind.a.blocking, b=kind.blocking, emulates=emulates, scheduler=scheduler, epilogue=epilogue
    )
    yield Static(gemm) if kind.is_basic else Grouped(gemm)


def _rank(rows: float, tiles: float, device: Device) -> Cost:
    """For so many `rows` to a matrix of B. With few, it takes only what the decoding kernels leave."""
    is_worth_it = rows > Sm120Config.tile_m or (rows > FEW_ROWS and 2 * tiles >= device.sm_count)
    return UNRIVALLED if is_worth_it else LIBRARY


@dataclass(frozen=True)
class Static:
    """One launch, on the operands as they are stored."""

    gemm: Sm120Config
    name, takes_a_bound = "sm120", False

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.gemm]

    def _schedule(self, problem: GemmProblem, device: Device) -> Schedule:
        return static.schedule(problem.sizes, (self.gemm.tile_m, self.gemm.tile_n), _ALONE, device.sm_count)

    def cost(self, problem: GemmProblem, device: Device) -> Cost | None:
        return _rank(problem.sizes.m, self._schedule(problem, device).cluster_tiles, device)

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        product = operands.as_stored(problem, self.gemm, self._schedule(problem, device))
        return Launches(device, [product], 0, slots.amax_to_clear(problem.epilogue))


@dataclass(frozen=True)
class Grouped:
    """A table of tiles, and then the product."""

    gemm: Sm120Config
    name, takes_a_bound = "grouped sm120", False

    @property
    def kernels(self) -> list[KernelConfig]:
        return [TableConfig(), self.gemm]

    def _layout(self, problem: GemmProblem) -> tuple[Groups, int]:
        """The groups, and the tiles across C."""
        m, n, _, experts = problem.sizes
        return Groups(experts, m, self.gemm.tile_m), grouped.tiles_across(n, self.gemm.tile_n)

    def cost(self, problem: GemmProblem, device: Device) -> Cost | None:
        (m, n, _, experts), (groups, across) = problem.sizes, self._layout(problem)
        if max((experts + 1) * n, groups.most_tiles * across) > slots.LARGEST_COUNT:
            return None
        rank = _rank(m / experts, experts * ceil_div(n, self.gemm.tile_n), device)
        return rank if slots.can_fuse(problem) else None

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        groups, across = self._layout(problem)
        count = groups.most_tiles * across
        tiles = Schedule(*_ALONE, min(count, device.sm_count), groups.most_tiles, across, count)
        work = StaticGroupedWork(WORKSPACE, problem.sizes.m, grouped.pitches(problem), tiles)
        launches = [grouped.listing(WORKSPACE, groups), operands.as_stored(problem, self.gemm, work)]
        return Launches(device, launches, groups.table_bytes)
