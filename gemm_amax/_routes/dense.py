"""The route that rewrites B too: passes decode or fold both operands into the workspace, for a plain GEMM."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from api_base.occupancy import resident_clusters
from api_base.tensors import padded_line
from gemm_amax._core import cost, layouts
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import GemmProblem
from gemm_amax._core.route import Candidate
from gemm_amax._routes import operands, slots, static
from gemm_amax._routes.slots import AT, NULL
from gemm_amax._routes.static import Shape
from gemm_amax_kernels.config.arguments import Bytes, Layout, Matrix, Schedule, Sizes, Strides
from gemm_amax_kernels.config.dense import BF16_BYTES, DenseConfig
from gemm_amax_kernels.config.formats import BF16, E4M3, FP8_BLOCK, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.passes import NO_TILES, DecodeConfig
from gemm_amax_kernels.config.rows import NATURAL_ORDER, RowsArguments, RowsConfig, RowsOutput
from gemm_amax_kernels.config.weights import TILE_K, DeepSpeedWeights

SLAB_BYTES = 64 * 2**20  # of folded weights at a time, if the problem is frugal
_TILE_M, _WIDTHS = 128, (256, 128)


def candidates(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """A request is a hint: the tiles here have 128 rows, and the clusters up to 2 CTAs."""
    a, b, output = kind.a, kind.b, kind.epilogue.output
    widths = kind.tiling.tile[1:] if kind.tiling.tile else _WIDTHS
    if b.deepspeed:
        decode = DecodeConfig(DeepSpeedWeights(b.deepspeed.byte), output, has_a=False)
        yield from (
            Decoded("dense deepspeed", each, DenseConfig(output, each, output), decode) for each in widths
        )
    elif b.blocking == FP8_BLOCK:
        return
    elif kind.is_basic and not kind.frugal and (a.blocking == b.blocking or a == operands.IN_PLACE):
        yield from (
            Decoded("dense", each, DenseConfig(output, each), DecodeConfig(kind.blocking)) for each in widths
        )
    if E4M3 in operands.mma_types(kind) and not kind.groups:
        name, gemm = "dense fast", DenseConfig(output, _WIDTHS[0], E4M3)
        if kind.epilogue.is_fused:
            name, gemm = f"fused {name}", dataclasses.replace(gemm, output=None, epilogue=Epilogue.FUSED)
        yield Folded(name, gemm, operands.rows_pass(a, E4M3), operands.rows_pass(b, E4M3))


def schedule(sizes: Sizes, width: int, cluster: Shape, device: Device) -> Schedule:
    return static.schedule(sizes, (_TILE_M, width), cluster, resident_clusters(device, cluster))


def schedules(sizes: Sizes, width: int, hint: Shape | None, device: Device) -> list[Schedule]:
    """First the cluster with fewer tiles outside C, which TMA is slow to fill with zeros.

    Then the one that shares the wider operand, which saves the most traffic from L2.
    """
    clusters = [(2, 1) if hint[0] > 1 else (1, min(hint[1], 2))] if hint else [(2, 1), (1, 2), (1, 1)]
    found = [schedule(sizes, width, cluster, device) for cluster in clusters]
    return sorted(found, key=lambda each: each.cluster_tiles * each.ctas)


@functools.lru_cache(1024)  # many M have the same count of tiles
def _ranked_clusters(
    row: str, sizes: Sizes, width: int, hint: Shape | None, slabs: float, device: Device
) -> list[cost.Option]:
    options = []
    for each in schedules(sizes, width, hint, device):
        waves = slabs * ceil_div(each.cluster_tiles, each.clusters)
        options.append((each[:2], [cost.Effort(row, waves, sizes.k / TILE_K, launches=slabs)]))
    return cost.ranked(options, device)


def whole_tiles(sizes: Sizes) -> Sizes:
    return Sizes(sizes.m + -sizes.m % _TILE_M, *sizes[1:])


@dataclass(frozen=True)
class Decoded:
    """Exact, for any layout and output. One pass decodes B, and A unless it is plain."""

    name: str
    tile: int
    gemm: DenseConfig
    decode: DecodeConfig
    takes_a_bound = False

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.decode, self.gemm]

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        if problem.b.deepspeed and not operands.fits_deepspeed(problem):
            return None
        m, n, k, l = sizes = problem.sizes
        moved = l * (n + (m if problem.a.blocking else 0)) * k * (problem.b.number.bits + BF16.bits) / 8
        options = _ranked_clusters(
            f"dense {self.tile}", whole_tiles(sizes), self.tile, problem.tiling.cluster, 1, device
        )
        return cost.total(options, [cost.of_a_pass(moved)], device)

    def plan(self, problem: GemmProblem, cluster: Shape, device: Device) -> Plan:
        m, n, k, l = sizes = problem.sizes
        decoded_m, epilogue = m if problem.a.blocking else 0, problem.epilogue
        line = Bytes(padded_line(k * BF16_BYTES))
        a, a_strides = (WORKSPACE, Strides(line, Bytes(m * line))) if decoded_m else (AT.a, problem.strides.a)
        b, b_strides = WORKSPACE + l * decoded_m * line, Strides(line, Bytes(n * line))
        run = problem.b.deepspeed.run if problem.b.deepspeed else 0
        buffers = (AT.a, AT.b, AT.sfa, AT.sfb, WORKSPACE, b, *slots.amax_to_prepare(epilogue))
        shape = (Sizes(decoded_m, n, k, l), *problem.layouts, a_strides, b_strides)
        decode = (self.decode, *buffers, *shape, run)
        matrices = Matrix(Bytes(a), NULL, Layout(a_strides)), Matrix(Bytes(b), NULL, Layout(b_strides))
        finish = slots.finish(problem, slots.affine(epilogue))
        gemm = (self.gemm, *matrices, finish, sizes, schedule(sizes, self.tile, cluster, device))
        return Launches(device, [decode, gemm], l * (decoded_m + n) * line)


@dataclass(frozen=True)
class Folded:
    """`precision="fast"` for very many rows. Both operands are folded to e4m3, B a slab at a time."""

    name: str
    gemm: DenseConfig
    fold_a: RowsConfig
    fold_b: RowsConfig
    tile = _WIDTHS[0]
    takes_a_bound = True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.fold_a, self.fold_b, self.gemm]

    def _slab_rows(self, problem: GemmProblem) -> int:
        """As few slabs as fit, and of about one size. Each is whole tiles."""
        _, n, k, l = problem.sizes
        if not problem.frugal or l > 1:
            return n
        tiles, fitting = ceil_div(n, self.tile), max(SLAB_BYTES // (k * self.tile), 1)
        return min(ceil_div(tiles, ceil_div(tiles, fitting)) * self.tile, n)

    def _options(self, problem: GemmProblem, rows: int, device: Device) -> list[cost.Option]:
        """For slabs of so many rows."""
        sizes = whole_tiles(problem.sizes._replace(n=rows))
        row = f"{self.name.removeprefix('fused ')} {self.tile}"
        return _ranked_clusters(row, sizes, self.tile, None, problem.sizes.n / rows, device)

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        m, n, k, l = problem.sizes
        if l * (m + n) > operands.LARGEST_COUNT or (
            problem.epilogue.is_fused and not slots.can_fuse(problem)
        ):
            return None
        slab, moved = self._slab_rows(problem), l * n * k * (problem.b.number.bits + E4M3.bits) / 8
        before = [operands.rewriting(problem, l * m, E4M3), cost.of_a_pass(moved, launches=n / slab)]
        return cost.total(self._options(problem, slab, device), before, device)

    def plan(self, problem: GemmProblem, cluster: Shape, device: Device) -> Plan:
        (m, n, k, l), slab = problem.sizes, self._slab_rows(problem)
        tokens = operands.by_rows(problem, self.fold_a, NATURAL_ORDER, device.sm_count)
        launches, line, used = tokens.launches, tokens.strides.line, tokens.workspace_bytes
        target = RowsOutput(WORKSPACE + used, WORKSPACE + used + l * slab * line, NATURAL_ORDER)
        for first in range(0, n, slab):
            rows = min(slab, n - first)
            if rows < slab:
                cluster = self._options(problem, rows, device)[0].schedule
            elements = AT.b + first * problem.strides.b.line
            scales = AT.sfb + layouts.blocked_bytes(1, first, k // problem.blocking.size)
            of_b = RowsArguments(elements, scales, NULL, Sizes(rows, n, k, l), problem.layouts[1], target)
            b = Matrix(*target[:2], Layout(Strides(line, Bytes(rows * line))))
            finish = slots.from_column(slots.finish(problem, tokens.affine), first)
            tiles = schedule(Sizes(m, rows, k, l), self.tile, cluster, device)
            sizes = Sizes(slots.sizes(problem).m, rows, k, l)
            launches.append((self.fold_b, of_b, NULL, 0, self.fold_b.spread(l * rows, k, None), NO_TILES))
            launches.append((self.gemm, tokens.matrix, b, finish, sizes, tiles))
        return Launches(device, launches, used + l * slab * (line + 4))
