"""The grouped scheduler under the narrow and the wide main loop: a table of tiles, and then the product.

The host never learns the groups' sizes, so a cost is that of rows that each go to a random expert.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from gemm_amax._core import cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, Extent, GemmProblem
from gemm_amax._routes import operands, slots
from gemm_amax._routes.slots import AT, NULL
from gemm_amax_kernels.config.arguments import Bytes
from gemm_amax_kernels.config.formats import ATOM_ROWS, BF16, ceil_div
from gemm_amax_kernels.config.narrow import TILE_WEIGHTS, NarrowConfig
from gemm_amax_kernels.config.passes import ClearConfig, TableConfig, TileList, TokensConfig
from gemm_amax_kernels.config.rows import RowsConfig
from gemm_amax_kernels.config.schedulers import GroupedWork, Groups, Pitches
from gemm_amax_kernels.config.weights import TILE_K
from gemm_amax_kernels.config.wide import WideConfig

GroupedConfig = NarrowConfig | WideConfig

FEW_WAVES = 2  # In so few, dynamic scheduling gains nothing.
_LAST_WAVE = 0.6  # by which dynamically scheduled CTAs end later than an even share would
_QUINTILES = (-1.3, -0.5, 0, 0.5, 1.3)  # their middles, in standard deviations
_COUNTER_BYTES = 4


def tiles_across(n: int, columns: int = TILE_WEIGHTS) -> int:
    """The most of this width that an expert's rows can touch, since each starts at an atom."""
    return ceil_div(n + ATOM_ROWS - math.gcd(n, ATOM_ROWS), columns)


def _across(problem: GemmProblem, gemm: GroupedConfig) -> int:
    n, columns = problem.sizes.n, gemm.weight_tiles * TILE_WEIGHTS
    return ceil_div(n, columns) if problem.b.is_transposed else tiles_across(n, columns)


def likely_experts(groups: Groups) -> float:
    """That have any rows."""
    return groups.experts * (1 - (1 - 1 / groups.experts) ** groups.rows)


@functools.lru_cache(64)  # candidates have the same tiles, and a layer's two products the same groups
def likely_tiles(groups: Groups) -> float:
    """Of tokens. The groups' sizes vary by the root of their mean."""
    used = likely_experts(groups)
    mean = groups.rows / used
    spread = math.sqrt(mean * (1 - 1 / groups.experts))
    sizes = [min(groups.rows, max(1, mean + each * spread)) for each in _QUINTILES]
    return used * sum(math.ceil(size / groups.tile_lines) for size in sizes) / len(sizes)


def pitches(problem: GemmProblem) -> Pitches:
    n, epilogue = problem.sizes.n, problem.epilogue
    global_values = {Extent.EACH_ROW: n, Extent.EACH_EXPERT: 1}.get(epilogue.b_global, 0)
    return Pitches(Bytes(4 * global_values), Bytes(n * epilogue.bias.bits // 8 if epilogue.bias else 0))


def without_groups(problem: GemmProblem) -> GemmProblem:
    """As a pass over A sees it."""
    return problem._replace(sizes=problem.sizes._replace(l=1)) if problem.groups else problem


def listing(table: int, groups: Groups) -> Launch:
    """It fills the table, and clears amax."""
    return TableConfig(), AT.ends, table, AT.amax, groups


def _groups(problem: GemmProblem, gemm: GroupedConfig) -> Groups:
    return Groups(problem.sizes.l, problem.sizes.m, gemm.tile_tokens)


def _waves(problem: GemmProblem, gemm: GroupedConfig, tiles: float, device: Device) -> float:
    return tiles * _across(problem, gemm) / (device.sm_count * gemm.ctas_per_sm)


def _options(problem: GemmProblem, name: str, gemm: GroupedConfig, device: Device) -> list[cost.Option]:
    """The one schedule, or none for sizes that the kernel cannot take."""
    (m, n, k, experts), groups = problem.sizes, _groups(problem, gemm)
    counts = (
        (experts + 1) * (k if problem.b.is_transposed else n),
        m,
        groups.most_tiles * _across(problem, gemm),
    )
    if max(counts) > slots.LARGEST_COUNT or not (
        slots.can_fuse(problem) and operands.can_reorder(problem, m)
    ):
        return []
    tiles, width = likely_tiles(groups), gemm.tile_tokens
    row = f"{name.removesuffix(', transposed')} {gemm.tile_tokens}"
    if gemm.is_fast or isinstance(gemm, WideConfig):
        width = next((each for each in gemm.widths if each >= m / tiles), width)
    # Where a row ends inside a fetch of L2's, two CTAs evict some of the rest before it is used.
    # On an H100, the paired kernel is then up to 11% quicker.
    if isinstance(gemm, NarrowConfig) and gemm.ctas_per_sm == 2 and problem.strides.b.line % gemm.fetch_bytes:
        row += ", refetching"
    waves = _waves(problem, gemm, tiles, device)
    waves = gemm.ctas_per_sm * (waves + _LAST_WAVE if waves > FEW_WAVES else math.ceil(waves))
    read = min(experts, tiles) * operands.weight_bytes(problem)
    return cost.ranked([(None, [cost.Effort(row, waves, ceil_div(k, TILE_K), width, 0, 0, read)])], device)


def _product(
    problem: GemmProblem,
    gemm: GroupedConfig,
    tokens: operands.Tokens,
    table: int,
    device: Device,
    claims: int = NULL,
) -> Launch:
    groups, across = _groups(problem, gemm), _across(problem, gemm)
    ctas = min(groups.most_tiles * across, device.sm_count * gemm.ctas_per_sm)
    follows = int(bool(problem.groups and problem.groups.follows_a_product))
    work = GroupedWork(
        Bytes(table),
        ctas,
        across,
        tokens.strides.line,
        pitches(problem),
        Bytes(claims),
        follows,
    )
    finish = slots.finish(problem, tokens.terms(problem))
    return gemm, tokens.matrix, slots.weights(problem), finish, slots.sizes(problem), work


@dataclass(frozen=True)
class Listed:
    """A first launch lists the tiles. It is also the pass over A, if there is one."""

    name: str
    gemm: GroupedConfig
    rewriting: TokensConfig | RowsConfig | None
    most_rows: float = math.inf
    takes_a_bound = True

    @property
    def tile(self) -> int:
        return self.gemm.tile_tokens

    @property
    def kernels(self) -> list[KernelConfig]:
        first = dataclasses.replace(self.rewriting, lists_tiles=True) if self.rewriting else TableConfig()
        return [first, self.gemm]

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        m = problem.sizes.m
        if m > self.most_rows or not (options := _options(problem, self.name, self.gemm, device)):
            return None
        return cost.total(options, [operands.rewriting(problem, m, BF16)] if self.rewriting else [], device)

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        # The pass leaves amax to the listing.
        rows = without_groups(problem)._replace(epilogue=problem.epilogue._replace(amax=Amax.UNWANTED))
        tokens = operands.rewritten(rows, self.rewriting, operands.order_for(self.gemm), device.sm_count)
        groups, table = _groups(problem, self.gemm), WORKSPACE + tokens.workspace_bytes
        first = listing(table, groups._replace(rows=slots.sizes(problem).m))
        if tokens.launches:
            first = (self.kernels[0], *tokens.launches[0][1:-1], TileList(*first[1:]))
        launches = [first, _product(problem, self.gemm, tokens, table, device)]
        return Launches(device, launches, tokens.workspace_bytes + groups.table_bytes)


@dataclass(frozen=True)
class InPlace:
    """Each CTA lists the tiles in its shared memory, and reorders A on its way."""

    name: str
    gemm: NarrowConfig
    tile, takes_a_bound = 8, True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [ClearConfig(), self.gemm]

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        fits = _groups(problem, self.gemm).table_bytes <= self.gemm.table_bytes
        options = _options(problem, self.name, self.gemm, device) if fits else []
        return cost.total(options, [], device) if options else None

    def plan(self, problem: GemmProblem, schedule: None, device: Device) -> Plan:
        waves = _waves(problem, self.gemm, likely_tiles(_groups(problem, self.gemm)), device)
        counter = WORKSPACE if waves > FEW_WAVES else NULL
        clearing = [(ClearConfig(), AT.amax, counter)] if problem.epilogue.amax or counter else []
        product = _product(problem, self.gemm, operands.in_place(problem), AT.ends, device, counter)
        return Launches(device, [*clearing, product], _COUNTER_BYTES if counter else 0)
