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
from gemm_amax._core.problem import GemmProblem, Operand
from gemm_amax._core.route import Candidate
from gemm_amax._routes import dense, grouped, narrow, operands, slots
from gemm_amax._routes.slots import NULL
from gemm_amax._routes.static import Shape
from gemm_amax_kernels.config.arguments import Schedule
from gemm_amax_kernels.config.dense import DenseConfig
from gemm_amax_kernels.config.formats import BF16, E4M3, FP8_BLOCK, WIDE, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.passes import ClearConfig, TableConfig
from gemm_amax_kernels.config.schedulers import Groups, Scheduler, SplitKWork, StaticGroupedWork, Work
from gemm_amax_kernels.config.weights import Fp8BlockWeights

STORED = Operand(E4M3, FP8_BLOCK)
_WIDTHS, _FUSED_WIDTHS = (256, 128, 64), (256, 128)
_MORE_WIDTHS = (192, 160)  # for bfloat16, the commonest C. They fill the last wave better.
_NARROW_TILES = (32, 64)
_config = functools.partial(DenseConfig, operand=E4M3, have_scales=True)


def candidates(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    if not (kind.fast and kind.a == kind.b == STORED):
        return
    if kind.groups:
        for width in _FUSED_WIDTHS:
            gemm = _config(None, width, scheduler=Scheduler.STATIC_GROUPED, epilogue=Epilogue.FUSED)
            yield Grouped(width, gemm)
    elif kind.is_basic and kind.epilogue.output in WIDE:
        for width in _WIDTHS + _MORE_WIDTHS * (kind.epilogue.output == BF16):
            yield Static("dense fp8_block", width, _config(kind.epilogue.output, width))
    else:
        for width in _FUSED_WIDTHS:
            yield Static("fused dense fp8_block", width, _config(None, width, epilogue=Epilogue.FUSED))
    for tile in _NARROW_TILES if kind.is_basic else ():
        yield SplitK(tile, NarrowConfig(Fp8BlockWeights(), tile, E4M3))


def _filling(problem: GemmProblem, gemm: DenseConfig, device: Device) -> cost.Effort:
    """TMA is slow to give the last tiles zeros for the rows that A lacks."""
    m, n, k, l = problem.sizes
    waves = l * ceil_div(n, gemm.tile_n) / device.sm_count
    return cost.Effort("dense fp8_block, filling", waves, k / FP8_BLOCK.size, -m % gemm.tile_m, launches=0)


def _launches(problem: GemmProblem, gemm: KernelConfig, work: Work, device: Device) -> Plan:
    """Only a fresh amax needs a launch before the product."""
    product, amax = operands.as_stored(problem, gemm, work), slots.amax_to_clear(problem.epilogue)
    return Launches(device, [(ClearConfig(), amax, NULL), product] if amax else [product])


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
        return cost.total(
            narrow.splits_of(problem, f"{self.name} {self.tile}", self.tile, 0, device), [], device
        )

    def plan(self, problem: GemmProblem, splits: int, device: Device) -> Plan:
        return _launches(problem, self.gemm, SplitKWork(splits, 0), device)


@dataclass(frozen=True)
class Static:
    name: str
    tile: int
    gemm: DenseConfig
    takes_a_bound = True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [ClearConfig(), self.gemm]

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        if self.gemm.is_fused and not (slots.can_fuse(problem) and problem.sizes.l == 1):
            return None
        row, sizes = f"dense fp8_block {self.tile}", dense.whole_tiles(problem.sizes)
        options = dense.ranked_clusters(row, sizes, self.tile, None, 1, device)
        return cost.total(options, [_filling(problem, self.gemm, device)], device)

    def plan(self, problem: GemmProblem, cluster: Shape, device: Device) -> Plan:
        return _launches(
            problem, self.gemm, dense.schedule(problem.sizes, self.tile, cluster, device), device
        )


@dataclass(frozen=True)
class Grouped:
    """A table of tiles, and then the product. Its schedule is how many CTAs share a tile of tokens."""

    tile: int
    gemm: DenseConfig
    name, takes_a_bound = "grouped dense fp8_block", False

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
