"""The loader: one thread in each CTA that keeps the ring of stages full.

CTAs that need the same box each fetch a slice of it, and multicast that to all of them. In a pair, every
copy reports to the barrier of the leader, which issues the MMAs for both.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.common import barriers, scheduler, tma
from gemm_amax_kernels.common.arguments import Layout, Schedule, Sizes
from gemm_amax_kernels.common.formats import ATOM_ROWS, ceil_div
from gemm_amax_kernels.common.scheduler import Seat, Tile
from gemm_amax_kernels.common.tma import TensorMap
from gemm_amax_kernels.sm100 import shared
from gemm_amax_kernels.sm100.config import CTA_ROWS, STAGE_K_BYTES, GemmConfig, OperandTile

_EVEN_RANKS = 0x5555


class Team(NamedTuple):
    """The CTAs that share a box, as a bit mask; how many they are; and which of them this one is."""

    ctas: Int32
    size: Int32
    member: Int32

    def slice_start(self, length: int) -> Int32:
        return scheduler.divide(self.member * length, self.size)[0]


class Teams(NamedTuple):
    a: Team  # and A's scales
    b: Team
    b_scales: Team


def describe_elements(
    config: GemmConfig,
    tile: OperandTile,
    address: Int64,
    rows: Int32,
    sizes: Sizes,
    layout: Layout,
    team: Int32,
) -> TensorMap:
    k_bytes = Int64(sizes.k) * config.blocking.bits // 8
    extents = (k_bytes, rows, sizes.l) if tile.k_major else (rows, k_bytes, sizes.l)
    return tma.describe(address, extents, layout.strides, tile.lines // team, tile.line_bytes)


def find_teams(config: GemmConfig, schedule: Schedule, seat: Seat) -> Teams:
    row, column = Team(seat.row, schedule.cluster_n, seat.n), Team(seat.column, schedule.cluster_m, seat.m)
    if config.ctas_per_mma == 1:
        return Teams(row, column, column)
    # The two CTAs of a pair hold different halves of B.
    same_half = Team(seat.column & (Int32(_EVEN_RANKS) << (seat.m & 1)), column.size >> 1, seat.m >> 1)
    return Teams(row, same_half, column)


@cute.jit
def load_tiles(
    config: Constexpr[GemmConfig],
    a_map: TensorMap,
    b_map: TensorMap,
    sfa_map: TensorMap,
    sfb_map: TensorMap,
    sizes: Sizes,
    schedule: Schedule,
) -> None:
    seat = scheduler.find_seat(schedule)
    teams = find_teams(config, schedule, seat)
    turn = Int32(0)
    for patch in range(scheduler.first_patch(), schedule.patches, schedule.clusters):
        tile = scheduler.find_tile(schedule, seat, patch, CTA_ROWS, config.tile_n)
        for step in cutlass.range(ceil_div(sizes.k, config.tile_k), unroll=1):
            shared.operand_ring(config).wait_empty(turn)
            load_stage(config, (a_map, b_map, sfa_map, sfb_map), seat, teams, tile, step, turn)
            turn += 1
    # Other CTAs' MMAs signal these barriers, and must have done so before this CTA can exit.
    for later in cutlass.range_constexpr(config.stages):
        shared.operand_ring(config).wait_empty(turn + later)


def load_stage(
    config: GemmConfig,
    maps: tuple[TensorMap, ...],
    seat: Seat,
    teams: Teams,
    tile: Tile,
    step: Int32,
    turn: Int32,
) -> None:
    a_map, b_map, sfa_map, sfb_map = maps
    stage, ctas = shared.stage(config, turn), config.ctas_per_mma
    half = seat.rank & (ctas - 1)
    full = shared.operand_ring(config).full(turn)
    stage_bytes = config.element_bytes + config.scale_bytes
    if ctas == 1:
        barriers.arrive_expecting(full, stage_bytes)
    else:
        barriers.arrive_expecting(full, 2 * stage_bytes, when=half == 0)
        full = barriers.in_cta(full, seat.rank - half)

    def load_elements(source: TensorMap, shape: OperandTile, row: Int32, smem: Int32, team: Team) -> None:
        line, k_byte = team.slice_start(shape.lines), step * STAGE_K_BYTES
        for panel in range(shape.panels):
            at = (k_byte, row + line) if shape.k_major else (row + panel * shape.line_bytes, k_byte + line)
            target = smem + panel * shape.panel_bytes + line * shape.line_bytes
            tma.load(source, (*at, tile.batch), target, full, team.ctas, ctas)

    def load_strip(source: TensorMap, row: Int32, smem: Int32, team: Team) -> None:
        byte = team.slice_start(config.strip_bytes)
        unit = step * (config.strip_bytes // tma.RUN_UNIT) + scheduler.divide(byte, tma.RUN_UNIT)[0]
        at = (unit, scheduler.divide(row, ATOM_ROWS)[0], tile.batch)
        tma.load(source, at, smem + byte, full, team.ctas, ctas)

    load_elements(a_map, config.a_tile, tile.row, stage.a, teams.a)
    load_elements(b_map, config.b_tile, tile.column + half * config.b_tile.rows, stage.b, teams.b)
    load_strip(sfa_map, tile.row, stage.a_scales, teams.a)
    for strip in range(config.b_strips):
        smem = stage.b_scales + strip * config.strip_bytes
        load_strip(sfb_map, tile.column + strip * ATOM_ROWS, smem, teams.b_scales)
