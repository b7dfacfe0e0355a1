"""`precision="fast"` for two operands in "fp8_block": they are multiplied as they are stored."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from api_base.occupancy import resident_clusters
from gemm_amax._core import cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, GemmProblem, Operand
from gemm_amax._core.route import Candidate
from gemm_amax._routes import dense, grouped, narrow, operands, slots, stream_k
from gemm_amax._routes.slots import NULL
from gemm_amax._routes.static import Shape
from gemm_amax._routes.stream_k import Grid, Sharing
from gemm_amax_kernels.config.arguments import Schedule, Sizes
from gemm_amax_kernels.config.formats import BF16, E4M3, FP8_BLOCK, WIDE, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.passes import ClearConfig, TableConfig
from gemm_amax_kernels.config.scaled import ScaledConfig
from gemm_amax_kernels.config.schedulers import (
    FLAG_BYTES,
    Groups,
    Scheduler,
    SplitKWork,
    StaticGroupedWork,
    StaticStreamKWork,
    partial_bytes,
)
from gemm_amax_kernels.config.weights import Fp8BlockWeights

STORED = Operand(E4M3, FP8_BLOCK)
_WIDTHS, _FUSED_WIDTHS = (256, 128, 64), (256, 128)
_MORE_WIDTHS = (192, 160)  # for bfloat16, the commonest C. They fill the last wave better.
_NARROW_TILES = (32, 64)


def candidates(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    if not (kind.fast and kind.a == kind.b == STORED):
        return
    if kind.groups:
        for width in _FUSED_WIDTHS:
            gemm = ScaledConfig(None, width, scheduler=Scheduler.STATIC_GROUPED, epilogue=Epilogue.FUSED)
            yield Grouped(width, gemm)
    elif kind.is_basic and kind.epilogue.output in WIDE:
        for width in _WIDTHS + _MORE_WIDTHS * (kind.epilogue.output == BF16):
            yield StreamK("scaled", width, ScaledConfig(kind.epilogue.output, width))
    else:
        for width in _FUSED_WIDTHS:
            yield StreamK("fused scaled", width, ScaledConfig(None, width, epilogue=Epilogue.FUSED))
    for tile in _NARROW_TILES if kind.is_basic else ():
        yield SplitK(tile, NarrowConfig(Fp8BlockWeights(), tile, E4M3))


def _filling(problem: GemmProblem, gemm: ScaledConfig, device: Device) -> cost.Effort:
    """TMA is slow to give the last tiles zeros for the rows that A lacks."""
    m, n, k, l = problem.sizes
    waves = l * ceil_div(n, gemm.tile_n) / device.sm_count
    return cost.Effort("scaled, filling", waves, k / FP8_BLOCK.size, -m % gemm.tile_m, launches=0)


def grid_of(tiles: Schedule, sizes: Sizes) -> Grid:
    k_tiles = ceil_div(sizes.k, FP8_BLOCK.size)
    return Grid(tiles.cluster_tiles_m, tiles.cluster_tiles_n, k_tiles, tiles.cluster_tiles)


@functools.lru_cache(4096)  # many M have the same count of tiles
def _options(width: int, sizes: Sizes, device: Device) -> list[cost.Option]:
    options = []
    for tiles in dense.schedules(sizes, width, None, device):
        grid, clusters = grid_of(tiles, sizes), resident_clusters(device, tiles[:2])
        for sharing, effort in stream_k.efforts(f"scaled {width}", width, grid, clusters, 0):
            options.append(((tiles[:2], sharing), [effort]))
    return cost.ranked(options, device)


@dataclass(frozen=True)
class SplitK:
    """For few rows, or few tiles."""

    tile: int
    gemm: NarrowConfig
    name, takes_a_bound = "narrow fp8_block", True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [ClearConfig(), self.gemm]

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        options = narrow.splits_of(problem, f"{self.name} {self.tile}", self.tile, 0, device)
        clearing = [cost.Effort(f"{self.name}, clearing amax")] * (problem.epilogue.amax == Amax.FRESH)
        return cost.total(options, clearing, device)

    def plan(self, problem: GemmProblem, splits: int, device: Device) -> Plan:
        product = operands.as_stored(problem, self.gemm, SplitKWork(splits, 0))
        amax = slots.amax_to_clear(problem.epilogue)
        return Launches(device, [(ClearConfig(), amax, NULL), product] if amax else [product])


@dataclass(frozen=True)
class StreamK:
    """One launch. Its schedule is the cluster's shape, and how the last wave is shared."""

    name: str
    tile: int
    gemm: ScaledConfig
    takes_a_bound = True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.gemm]

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        if self.gemm.is_fused and not (slots.can_fuse(problem) and problem.sizes.l == 1):
            return None
        options = _options(self.tile, dense.whole_tiles(problem.sizes), device)
        return cost.total(options, [_filling(problem, self.gemm, device)], device)

    def plan(self, problem: GemmProblem, schedule: tuple[Shape, Sharing], device: Device) -> Plan:
        cluster, sharing = schedule
        tiles = dense.schedule(problem.sizes, self.tile, cluster, device)
        shares = stream_k.share_out(
            grid_of(tiles, problem.sizes), sharing, resident_clusters(device, cluster)
        )
        sums = shares.sharers * tiles.ctas * partial_bytes(self.tile)
        flags = shares.clusters * tiles.ctas * FLAG_BYTES if problem.epilogue.amax == Amax.FRESH else 0
        places = WORKSPACE if sums else NULL, WORKSPACE + sums if flags else NULL
        work = StaticStreamKWork(tiles._replace(clusters=shares.clusters), shares, *places)
        return Launches(device, [operands.as_stored(problem, self.gemm, work)], sums + flags)


@dataclass(frozen=True)
class Grouped:
    """A table of tiles, and then the product. Its schedule is how many CTAs share a tile of tokens."""

    tile: int
    gemm: ScaledConfig
    name, takes_a_bound = "grouped scaled", False

    @property
    def kernels(self) -> list[KernelConfig]:
        return [TableConfig(), self.gemm]

    def _layout(self, problem: GemmProblem, ctas: int, device: Device) -> tuple[Groups, int, int]:
        """The groups, the cluster tiles across C, and the clusters that the device has room for."""
        m, n, _, experts = problem.sizes
        across = grouped.tiles_across(n, ctas * self.tile)
        return Groups(experts, m, self.gemm.tile_m), across, resident_clusters(device, (1, ctas))

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        (_, n, k, experts), options = problem.sizes, []
        for ctas in (2, 1):
            groups, across, clusters = self._layout(problem, ctas, device)
            if max((experts + 1) * n, groups.most_tiles * across) > slots.LARGEST_COUNT:
                return None
            tiles = grouped.likely_tiles(groups)
            waves = ceil_div(round(tiles * across), clusters)
            read = min(experts, tiles) * operands.weight_bytes(problem)
            effort = cost.Effort(f"{self.name} {self.tile}", waves, ceil_div(k, FP8_BLOCK.size), bytes=read)
            options.append((ctas, [effort]))
        return cost.total(cost.ranked(options, device), [], device) if slots.can_fuse(problem) else None

    def plan(self, problem: GemmProblem, ctas: int, device: Device) -> Plan:
        groups, across, clusters = self._layout(problem, ctas, device)
        count = groups.most_tiles * across
        tiles = Schedule(1, ctas, min(count, clusters), groups.most_tiles, across, count)
        work = StaticGroupedWork(WORKSPACE, problem.sizes.m, grouped.pitches(problem), tiles)
        launches = [grouped.listing(WORKSPACE, groups), operands.as_stored(problem, self.gemm, work)]
        return Launches(device, launches, groups.table_bytes)
