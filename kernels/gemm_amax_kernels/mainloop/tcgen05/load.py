"""The producer: one thread in each CTA that keeps the pipeline of stages full.

CTAs that need the same box each fetch a slice of it, and multicast that to all of them. In a pair, every
copy reports to the barrier of the leader, which issues the MMAs for both.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.arch import barriers, ptx, tma
from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Schedule, Sizes
from gemm_amax_kernels.config.formats import ATOM_ROWS
from gemm_amax_kernels.config.tcgen05 import STAGE_K_BYTES, OperandTile, Tcgen05Config
from gemm_amax_kernels.mainloop.tcgen05 import shared
from gemm_amax_kernels.scheduler import static as scheduler
from gemm_amax_kernels.scheduler.work_tile import ClusterCoord, PersistentScheduler, WorkTile

_EVEN_RANKS = 0x5555


class MulticastGroup(NamedTuple):
    """The CTAs that share a box, as a bit mask; how many they are; and which of them this one is."""

    ctas: Int32
    size: Int32
    member: Int32

    def slice_start(self, length: int) -> Int32:
        return scheduler.divide(self.member * length, self.size)[0]


class MulticastGroups(NamedTuple):
    a: MulticastGroup  # and A's scales
    b: MulticastGroup
    b_scales: MulticastGroup


class Maps(NamedTuple):
    """A padded operand's map can only have whole boxes, so `last` has the box that ends at K."""

    a: TensorMap
    b: TensorMap
    a_scales: TensorMap
    b_scales: TensorMap
    last: TensorMap


class Source(NamedTuple):
    """An operand in global memory."""

    matrix: Matrix
    rows: Int32
    scale_rows: Int32


def describe(config: Tcgen05Config, a: Source, b: Source, sizes: Sizes, schedule: Schedule) -> Maps:
    """Of `sizes`, only K and L count."""
    b_multicast_group = schedule.cluster_m // config.ctas_per_mma
    a_maps = _describe_elements(config, config.a_tile, a, sizes, schedule.cluster_n)
    b_maps = _describe_elements(config, config.b_tile, b, sizes, b_multicast_group)
    a_scales, b_scales = [
        tma.describe_scales(
            each.matrix.scales, config.blocking, each.scale_rows, sizes, config.strip_bytes // multicast_group
        )
        for each, multicast_group in ((a, schedule.cluster_n), (b, schedule.cluster_m))
    ]
    return Maps(a_maps[0], b_maps[0], a_scales, b_scales, (a_maps if config.padded == "a" else b_maps)[-1])


def _describe_elements(
    config: Tcgen05Config, tile: OperandTile, source: Source, sizes: Sizes, multicast_group: Int32
) -> list[TensorMap]:
    address, strides = source.matrix.elements, source.matrix.layout.strides
    rows, lines = source.rows, tile.lines // multicast_group
    if tile.is_padded:
        parts = ((0, sizes.k & -config.tile_k), (sizes.k - config.tile_k, config.tile_k))
        return [
            tma.describe_padded_fp4(address + first // 2, (count, rows, sizes.l), strides, lines)
            for first, count in parts
        ]
    k_bytes = Int64(sizes.k) * config.blocking.bits // 8
    extents = (k_bytes, rows, sizes.l) if tile.k_major else (rows, k_bytes, sizes.l)
    return [tma.describe(address, extents, strides, lines, tile.line_bytes)]


def find_multicast_groups(
    config: Tcgen05Config, schedule: Schedule, cluster_coord: ClusterCoord
) -> MulticastGroups:
    row, column = (
        MulticastGroup(cluster_coord.row, schedule.cluster_n, cluster_coord.n),
        MulticastGroup(cluster_coord.column, schedule.cluster_m, cluster_coord.m),
    )
    if config.ctas_per_mma == 1:
        return MulticastGroups(row, column, column)
    # The two CTAs of a pair hold different halves of B.
    same_half = MulticastGroup(
        cluster_coord.column & (Int32(_EVEN_RANKS) << (cluster_coord.m & 1)),
        column.size >> 1,
        cluster_coord.m >> 1,
    )
    return MulticastGroups(row, same_half, column)


@cute.jit
def load_tiles(config: Constexpr[Tcgen05Config], maps: Maps, scheduler: PersistentScheduler) -> None:
    cluster_coord = scheduler.cluster_coord()
    multicast_groups = find_multicast_groups(config, scheduler.schedule, cluster_coord)
    state = Int32(0)
    first, end, stride = scheduler.cluster_tiles()
    for cluster_tile in cutlass.range(first, end, stride, unroll=1):
        tile = scheduler.tile(config, cluster_coord, cluster_tile)
        first_k, end_k = scheduler.k_range(config, tile)
        for k in cutlass.range(first_k, end_k, config.tile_k, unroll=1):
            shared.operand_pipeline(config).wait_empty(state)
            load_stage(config, maps, cluster_coord, multicast_groups, tile, k, end_k, state)
            state += 1
    # Other CTAs' MMAs signal these barriers, and must have done so before this CTA can exit.
    for later in cutlass.range_constexpr(config.stages):
        shared.operand_pipeline(config).wait_empty(state + later)


def load_stage(
    config: Tcgen05Config,
    maps: Maps,
    cluster_coord: ClusterCoord,
    multicast_groups: MulticastGroups,
    tile: WorkTile,
    k: Int32,
    end_k: Int32,
    state: Int32,
) -> None:
    stage, ctas = shared.stage(config, state), config.ctas_per_mma
    k_tile, half = scheduler.divide(k, config.tile_k)[0], cluster_coord.rank & (ctas - 1)
    full = expect_stage(config, cluster_coord, state)

    def load_elements(
        source: TensorMap, shape: OperandTile, row: Int32, smem: Int32, multicast_group: MulticastGroup
    ) -> None:
        line, k_byte = multicast_group.slice_start(shape.lines), k_tile * STAGE_K_BYTES
        policy = tma.evict_first() if config.is_swapped and source is maps.a else None
        if shape.is_padded:
            is_short = k + config.tile_k > end_k
            source, k_byte = tma.Either(is_short, maps.last, source), ptx.select(is_short, Int32(0), k)
        for panel in range(shape.panels):
            at = (k_byte, row + line) if shape.k_major else (row + panel * shape.line_bytes, k_byte + line)
            target = smem + panel * shape.panel_bytes + line * shape.line_bytes
            tma.load(source, (*at, tile.batch), target, full, multicast_group.ctas, ctas, policy)

    def load_strip(source: TensorMap, row: Int32, smem: Int32, multicast_group: MulticastGroup) -> None:
        byte = multicast_group.slice_start(config.strip_bytes)
        unit = k_tile * (config.strip_bytes // tma.RUN_UNIT) + scheduler.divide(byte, tma.RUN_UNIT)[0]
        at = (unit, scheduler.divide(row, ATOM_ROWS)[0], tile.batch)
        tma.load(source, at, smem + byte, full, multicast_group.ctas, ctas)

    load_elements(maps.a, config.a_tile, tile.m, stage.a, multicast_groups.a)
    load_elements(maps.b, config.b_tile, tile.n + half * config.b_tile.rows, stage.b, multicast_groups.b)
    load_strip(maps.a_scales, tile.scale_row, stage.a_scales, multicast_groups.a)
    for strip in range(config.b_strips):
        smem = stage.b_scales + strip * config.strip_bytes
        load_strip(maps.b_scales, tile.n + strip * ATOM_ROWS, smem, multicast_groups.b_scales)


def expect_stage(config: Tcgen05Config, cluster_coord: ClusterCoord, state: Int32) -> Int32:
    """Returns the barrier that the stage's copies report to."""
    full = shared.operand_pipeline(config).full(state)
    stage_bytes = config.a_tile.copied_bytes + config.b_tile.copied_bytes + config.scale_bytes
    if config.ctas_per_mma == 1:
        barriers.arrive_expecting(full, stage_bytes)
        return full
    barriers.arrive_expecting(full, 2 * stage_bytes, when=(cluster_coord.rank & 1) == 0)
    return barriers.in_cta(full, cluster_coord.rank & -2)
