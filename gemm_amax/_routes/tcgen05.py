"""The route of Blackwell's block-scaled tensor cores. It has not been timed, so rules choose the kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from api_base.occupancy import resident_clusters
from gemm_amax._core import layouts
from gemm_amax._core.cost import Cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Buffers, GemmProblem, Tiling
from gemm_amax._core.route import UNRIVALLED, Candidate
from gemm_amax._routes import grouped, narrow, slots, static
from gemm_amax._routes.slots import AT
from gemm_amax._routes.static import Shape
from gemm_amax_kernels.config.arguments import Bytes, Matrix, Schedule, Sizes
from gemm_amax_kernels.config.formats import ATOM_BYTES, BLOCKINGS, MXFP4, MXFP8, Blocking, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.passes import PaddingConfig, RealignConfig, TableConfig
from gemm_amax_kernels.config.schedulers import Groups, Scheduler, SplitKWork, StaticGroupedWork, Work
from gemm_amax_kernels.config.tcgen05 import (
    CHUNK_COLUMNS,
    CTA_ROWS,
    MMA_K_BYTES,
    PADDED_ALIGNMENT,
    STAGE_K_BYTES,
    SWAPPED_TILE_TOKENS,
    Atoms,
    Tcgen05Config,
)

TILES, GROUPED_TILES = ((256, 256), (256, 128), (128, 128)), ((128, 128), (128, 256), (256, 256))
_MOST_SPLITS = 4
_WEIGHTS = Buffers._fields.index("b")


def candidates(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """Only the grouped kernel has the fused epilogue, so it also takes a product with no groups."""
    blocking, is_mixed = kind.a.blocking, _is_mixed(kind)
    if blocking not in BLOCKINGS or not (blocking == kind.b.blocking or is_mixed):
        return
    if not kind.is_basic:
        for tile in GROUPED_TILES:
            yield Grouped(
                tile,
                Tcgen05Config(
                    blocking,
                    None,
                    *tile,
                    padded="b" * is_mixed,
                    scheduler=Scheduler.STATIC_GROUPED,
                    epilogue=Epilogue.FUSED,
                ),
            )
        return
    passes, majors = [PaddingConfig()] * (blocking.bits == 4), (kind.a.k_major, kind.b.k_major)
    # Asking for a tile or a cluster shape is asking for the persistent kernel.
    for width in SWAPPED_TILE_TOKENS if all(majors) and kind.tiling == Tiling() else ():
        gemm = Tcgen05Config(
            blocking, None, CTA_ROWS, width, padded="a" * is_mixed, scheduler=Scheduler.SPLIT_K
        )
        yield Swapped(width, [*passes, gemm], gemm.tile_k)
    for tile in [kind.tiling.tile] if kind.tiling.tile else TILES:
        yield Persistent(
            tile, [*passes, Tcgen05Config(blocking, kind.epilogue.output, *tile, *majors, "b" * is_mixed)]
        )


def choose_tiling(sizes: Sizes, request: Tiling) -> tuple[Shape, Shape]:
    """A request is followed. Otherwise large products get CTA pairs, which halve each SM's traffic for B."""
    largest, middle, single = TILES
    may_pair = request.cluster is None or request.cluster[0] % 2 == 0
    if request.tile:
        tile = request.tile
    elif may_pair and sizes.m >= 512 and sizes.n >= 256:
        tile = largest
    else:
        tile = middle if may_pair and sizes.m > 128 else single
    return tile, request.cluster or (tile[0] // CTA_ROWS, 1)


def choose_splits(tiles: int, k_tiles: int, device: Device) -> int:
    return narrow.splits_of_k("tcgen05 swapped", tiles, k_tiles, 0, 0, device, _MOST_SPLITS)[0].schedule


def choose_grouped_tile(problem: GemmProblem, device: Device) -> Shape:
    """Pairs for large groups, as with no groups, and small tiles if larger ones would leave SMs idle."""
    (m, n, _, experts), (small, large, pair) = problem.sizes, GROUPED_TILES
    if m >= 512 * experts:
        return pair
    tiles = grouped.likely_tiles(Groups(experts, m, CTA_ROWS)) * grouped.tiles_across(n, large[1])
    return large if tiles >= device.sm_count else small


def _is_mixed(kind: GemmProblem) -> bool:
    return (kind.a.blocking, kind.b.blocking) == (MXFP8, MXFP4)


def _blocking(kind: GemmProblem) -> Blocking:
    """The instruction's."""
    assert kind.a.blocking
    return kind.a.blocking


def _fits_tma(problem: GemmProblem) -> bool:
    """It pads fp4 only in whole lines of a box, each of which starts aligned. The last one ends at K."""
    k = problem.sizes.k
    return not _is_mixed(problem) or (k >= STAGE_K_BYTES and k % (2 * PADDED_ALIGNMENT) == 0)


def _ends_inside_an_mma(problem: GemmProblem) -> bool:
    _, bits, _, size = _blocking(problem)
    return ceil_div(problem.sizes.k, size) % (MMA_K_BYTES * 8 // bits // size) != 0


class _WithAlignedWeights(NamedTuple):
    """Padded fp4 needs that. Everything else asks for only 16 bytes."""

    plan: Plan

    def run(self, tensors: Sequence[Any], number: float = 1.0, buffers: Sequence[Any] | None = None) -> None:
        if tensors[_WEIGHTS].data_ptr() % PADDED_ALIGNMENT:
            tensors = [each.clone() if index == _WEIGHTS else each for index, each in enumerate(tensors)]
            buffers = None
        self.plan.run(tensors, number, buffers)


def _aligning(problem: GemmProblem, plan: Plan) -> Plan:
    return _WithAlignedWeights(plan) if _is_mixed(problem) else plan


def _product(
    problem: GemmProblem, gemm: KernelConfig, work: Work, sfa: int = AT.sfa, sfb: int = AT.sfb
) -> Launch:
    a, b = map(Matrix, (AT.a, AT.b), (Bytes(sfa), Bytes(sfb)), problem.layouts)
    return gemm, a, b, slots.finish(problem, slots.affine(problem.epilogue)), problem.sizes, work


def _plan(problem: GemmProblem, device: Device, gemm: KernelConfig, work: Work) -> Plan:
    """Where K ends inside an MMA, a pass first copies the scales with their padding cleared."""
    (m, n, k, l), epilogue = problem.sizes, problem.epilogue
    if not _ends_inside_an_mma(problem):
        return _aligning(
            problem, Launches(device, [_product(problem, gemm, work)], 0, slots.amax_to_clear(epilogue))
        )
    blocks = ceil_div(k, _blocking(problem).size)
    a_bytes, b_bytes = (layouts.blocked_bytes(l, rows, blocks) for rows in (m, n))
    atoms = Atoms(a_bytes // ATOM_BYTES, b_bytes // ATOM_BYTES, blocks)
    clearing = (PaddingConfig(), AT.sfa, AT.sfb, WORKSPACE, *slots.amax_to_prepare(epilogue), atoms)
    product = _product(problem, gemm, work, WORKSPACE, WORKSPACE + a_bytes)
    return Launches(device, [clearing, product], a_bytes + b_bytes)


@dataclass(frozen=True)
class Swapped:
    """Few rows: the weights take the MMA's 128 rows, and a cluster splits K."""

    tile: int
    kernels: Sequence[KernelConfig]
    tile_k: int
    name, takes_a_bound = "tcgen05 swapped", False

    def _splits(self, problem: GemmProblem, device: Device) -> int:
        _, n, k, l = problem.sizes
        return choose_splits(ceil_div(n, CTA_ROWS) * l, ceil_div(k, self.tile_k), device)

    def cost(self, problem: GemmProblem, device: Device) -> Cost | None:
        """The widest tile is no narrower than the persistent kernel's, so it is only worth a split of K."""
        fits = problem.sizes.m <= self.tile and _fits_tma(problem)
        return UNRIVALLED if fits and (self.tile < CTA_ROWS or self._splits(problem, device) > 1) else None

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        return _plan(problem, device, self.kernels[-1], SplitKWork(self._splits(problem, device)))


@dataclass(frozen=True)
class Persistent:
    """Many rows, on the operands as they are stored."""

    tile: Shape
    kernels: Sequence[KernelConfig]
    name, takes_a_bound = "tcgen05", False

    def cost(self, problem: GemmProblem, device: Device) -> Cost | None:
        is_chosen = choose_tiling(problem.sizes, problem.tiling)[0] == self.tile
        return UNRIVALLED if is_chosen and _fits_tma(problem) else None

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        _, cluster = choose_tiling(problem.sizes, problem.tiling)
        if not (clusters := resident_clusters(device, cluster)):  # the rule's own always fit
            raise RuntimeError(
                f"{device} cannot run a cluster of {cluster}: choose a smaller cluster_shape_mn"
            )
        tiles = static.schedule(problem.sizes, (CTA_ROWS, self.tile[1]), cluster, clusters)
        return _plan(problem, device, self.kernels[-1], tiles)


@dataclass(frozen=True)
class Grouped:
    """Three launches: a table of tiles, the scales of A for those tiles, and the product."""

    tile: Shape
    gemm: Tcgen05Config
    name, takes_a_bound = "grouped tcgen05", False

    @property
    def kernels(self) -> list[KernelConfig]:
        return [TableConfig(), RealignConfig(), self.gemm]

    def _layout(self, problem: GemmProblem) -> tuple[Groups, int, int]:
        """The groups, the tiles across C, and the bytes of A's scales if they have to be moved to atoms."""
        m, n, k, experts = problem.sizes
        groups = Groups(experts, m, self.tile[0])
        rows = groups.most_tiles * groups.tile_lines if experts > 1 else 0
        return (
            groups,
            grouped.tiles_across(n, self.tile[1]),
            layouts.blocked_bytes(1, rows, k // _blocking(problem).size),
        )

    def cost(self, problem: GemmProblem, device: Device) -> Cost | None:
        """Clearing the padding of the weights' scales would read those of idle experts too."""
        (_, n, _, experts), (groups, across, scale_bytes) = problem.sizes, self._layout(problem)
        counts = ((experts + 1) * n, groups.most_tiles * max(self.tile[0], across), scale_bytes // ATOM_BYTES)
        has_n = n % (CHUNK_COLUMNS << problem.epilogue.activation.is_gated) == 0
        has_k = _fits_tma(problem) and not _ends_inside_an_mma(problem)
        fits = has_n and has_k and max(counts) <= slots.LARGEST_COUNT
        return UNRIVALLED if fits and choose_grouped_tile(problem, device) == self.tile else None

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        (groups, across, scale_bytes), cluster = self._layout(problem), (self.tile[0] // CTA_ROWS, 1)
        count = groups.most_tiles * across
        tiles = Schedule(
            *cluster, min(count, resident_clusters(device, cluster)), groups.most_tiles, across, count
        )
        table, sfa, scale_rows = WORKSPACE + scale_bytes, int(AT.sfa), problem.sizes.m
        launches = [grouped.listing(table, groups)]
        if scale_bytes:
            sfa, scale_rows = WORKSPACE, groups.most_tiles * self.tile[0]
            blocks = problem.sizes.k // _blocking(problem).size
            launches.append((RealignConfig(), AT.sfa, table, sfa, groups, blocks, scale_bytes // ATOM_BYTES))
        work = StaticGroupedWork(Bytes(table), scale_rows, grouped.pitches(problem), tiles)
        launches.append(_product(problem, self.gemm, work, sfa))
        return _aligning(problem, Launches(device, launches, scale_bytes + groups.table_bytes))
