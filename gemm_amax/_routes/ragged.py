"""Ragged groups on the streaming kernel's main loop: the tokens, a table of their tiles, and the product."""

import math

from api_base import launches
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Buffers, Extent, GroupedProblem, Problem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import slots, streaming
from gemm_amax._routes.slots import AT
from gemm_amax_kernels.common.arguments import Bytes
from gemm_amax_kernels.common.formats import FORMATS, OUTPUTS, ceil_div
from gemm_amax_kernels.common.weights import ScaledWeights
from gemm_amax_kernels.streaming.config import (
    ENTRY_BYTES,
    TILE_TOKENS,
    TILE_WEIGHTS,
    Experts,
    Groups,
    RaggedConfig,
    TilesConfig,
    Work,
)

ENDS = launches.addresses(len(Buffers._fields) + 1)[-1]
_LANE_COLUMNS = 4  # which a lane stores at once
_LARGEST_COUNT = 2**30  # of B's rows, of token lines, and of tiles. The kernel adds to them in 31 bits.


def _all_rows(problem: GroupedProblem) -> Problem:
    """For the pass over A, which knows nothing of groups."""
    sizes = problem.sizes and problem.sizes._replace(l=1)
    return Problem(sizes, problem.strides, problem.a, problem.b, problem.epilogue)


def _weight_tiles(n: int) -> int:
    return ceil_div(n + TILE_WEIGHTS - math.gcd(n, TILE_WEIGHTS), TILE_WEIGHTS)


class Ragged(Route[GroupedProblem]):
    problem_type = GroupedProblem

    def __init__(self, portable: bool, most_rows: float = math.inf) -> None:
        """Groups of more than `most_rows`, on average, are left to the dense routes."""
        self._portable, self._most_rows = portable, most_rows
        self._tiles = [tile for tile in TILE_TOKENS if tile <= 32 or not portable]

    def _configs(self, weights: ScaledWeights) -> dict[int, KernelConfig]:
        return {tile: RaggedConfig(weights, tile, portable=self._portable) for tile in self._tiles}

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        dense = _all_rows(problem)
        return [streaming.tokens(dense), TilesConfig(), *self._configs(streaming.weights(dense)).values()]

    def all_kernels(self) -> list[KernelConfig]:
        kinds = [ScaledWeights(format.blocking, format.element) for format in FORMATS.values()]
        return [TilesConfig(), *(config for kind in kinds for config in self._configs(kind).values())]

    def _groups(self, problem: GroupedProblem) -> Groups:
        """A second tile reads the expert again, so one should hold a group two deviations above the mean."""
        (rows, _, _, experts), parts = problem.sizes, streaming.parts(_all_rows(problem))
        mean = rows / min(rows, experts)
        wanted = min(rows, mean + 2 * math.sqrt(mean)) * parts
        return Groups(
            experts, rows, parts, next((tile for tile in self._tiles if tile >= wanted), self._tiles[-1])
        )

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        (rows, n, _, experts), groups = problem.sizes, self._groups(problem)
        counts = ((experts + 1) * n, rows * groups.parts, groups.most_tiles * _weight_tiles(n))
        fits = n % _LANE_COLUMNS == 0 and max(counts) <= _LARGEST_COUNT and streaming.fits(_all_rows(problem))
        return 0.0 if fits and rows <= self._most_rows * experts else NEVER

    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        (sizes, strides, _, _, epilogue, activation), dense = problem, _all_rows(problem)
        first, token_strides, terms, token_bytes = streaming.rewrite(dense)
        groups, table = self._groups(problem), WORKSPACE + token_bytes
        config = RaggedConfig(streaming.weights(dense), groups.tile_lines, portable=self._portable)
        global_values = {Extent.EACH_ROW: sizes.n, Extent.EACH_EXPERT: 1}.get(epilogue.b_global, 0)
        experts = Experts(
            min(groups.most_tiles * _weight_tiles(sizes.n), device.sm_count * config.ctas_per_sm),
            _weight_tiles(sizes.n),
            Bytes(4 * global_values),
            Bytes(sizes.n * epilogue.bias.bits // 8 if epilogue.bias else 0),
        )
        work = Work(1, groups.parts, 0, OUTPUTS.index(epilogue.output), token_strides, strides.b, strides.c)
        buffers = (WORKSPACE, AT.b, AT.sfb, table, AT.c, slots.amax(epilogue))
        product = (config, *buffers, terms, activation, sizes, work, experts)
        workspace_bytes = token_bytes + (1 + groups.most_tiles) * ENTRY_BYTES
        return Launches(device, [first, (TilesConfig(), ENDS, table, groups), product], workspace_bytes)
