"""The route for a handful of rows, or of rows to an expert. A CTA has a few weights, and all of K."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import Launches
from gemm_amax._core import cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, GemmProblem, Tiling
from gemm_amax._core.route import Candidate
from gemm_amax._routes import grouped, operands, slots
from gemm_amax._routes.slots import AT, NULL
from gemm_amax_kernels.config.formats import ATOM_ROWS, FP8_BLOCK, K_GRANULE, WIDE, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.gemv import MAX_WARPS, GemvConfig, tiles_for
from gemm_amax_kernels.config.passes import ClearConfig, TokensConfig
from gemm_amax_kernels.config.rows import NATURAL_ORDER, RowsConfig
from gemm_amax_kernels.config.schedulers import ChosenWork, Groups, Scheduler, SlicedKWork, SortedWork
from gemm_amax_kernels.config.weights import TILE_K

MOST_ROWS, MOST_GROUPED_ROWS = 32, 64  # With more, the narrow kernel always wins.
_SLICES = (1, 2, 3, 4, 6, 8, 12, 16)
_SCHEDULERS = 4  # of an SM
_LARGEST_GRID = 2**16 - 1  # in its second and third dimension


def candidates(kind: GemmProblem, quantizes: bool = True) -> Iterator[Candidate[GemmProblem]]:
    """Asking for a tile or a cluster shape is asking for another kernel."""
    a, b, epilogue = kind.a, kind.b, kind.epilogue
    if not (b.blocking and a.k_major and b.k_major) or kind.tiling != Tiling():
        return
    if (
        epilogue.format
        or epilogue.output.bits < 8
        or (a.rounded_to and not quantizes)
        or a.blocking == FP8_BLOCK
    ):
        return
    weights, operand = operands.weights(kind), operands.exact_type(kind)
    before = None if operands.is_plain(a) else operands.narrow_pass(kind, NATURAL_ORDER)
    tiles = tiles_for(weights, operand)
    if kind.is_basic:
        yield from (Sliced("gemv", GemvConfig(weights, *tile, operand), before) for tile in tiles)
        return
    is_chosen, tile = kind.groups and kind.groups.choices, max(each for each in tiles if each[0] == 8)
    name, scheduler = ("chosen gemv", Scheduler.CHOSEN) if is_chosen else ("grouped gemv", Scheduler.SORTED)
    if not (is_chosen and before):
        yield Sliced(
            name, GemvConfig(weights, *tile, operand, scheduler=scheduler, epilogue=Epilogue.FUSED), before
        )


def on_blackwell(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """There, an entry quantizes A first."""
    return candidates(kind, quantizes=False)


@functools.lru_cache(4096)
def _options(
    row: str, ctas: int, addends: int, k_tiles: int, tokens: int, read: float, device: Device
) -> list[cost.Option]:
    """The waves are the warps of an SM's scheduler. Each round of CTAs that fit an SM waits once a k-tile."""
    options, on_an_sm = [], ceil_div(ctas, device.sm_count)
    for slices in _SLICES:
        if slices <= k_tiles and (warps := slices * addends) <= MAX_WARPS:
            own, rounds = ceil_div(k_tiles, slices), ceil_div(on_an_sm, MAX_WARPS // warps)
            waves = ceil_div(on_an_sm * warps, _SCHEDULERS)
            options.append((slices, [cost.Effort(row, waves, own, tokens, rounds, rounds * own, read)]))
    return cost.ranked(options, device)


def _addends(problem: GemmProblem) -> int:
    choices = problem.groups and problem.groups.choices
    return choices.of_a_token if choices and choices.weight else 1


def _work(problem: GemmProblem, slices: int, is_first: bool) -> SlicedKWork | SortedWork | ChosenWork:
    """Only the first launch of a plan knows what it follows."""
    if problem.is_basic:
        return SlicedKWork(slices)
    groups = problem.groups
    last = (grouped.pitches(problem), int(bool(is_first and groups and groups.follows_a_product)))
    if not (choices := groups and groups.choices):
        return SortedWork(slices, AT.ends, *last)
    weights, weight_type = (AT.routing_weights, WIDE.index(choices.weight)) if choices.weight else (NULL, 0)
    addends = _addends(problem)
    counts = (choices.index_bytes, choices.of_a_token // addends, addends)
    return ChosenWork(slices, AT.ends, *counts, weights, weight_type, *last)


@dataclass(frozen=True)
class Sliced:
    """With no pass `before` it, the kernel reads A where it lies."""

    name: str
    gemm: GemvConfig
    before: RowsConfig | TokensConfig | None
    takes_a_bound = True

    @property
    def tile(self) -> tuple[int, int]:
        return self.gemm.tile_tokens, self.gemm.tile_weights

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.before or ClearConfig(), self.gemm]

    def _fits(self, problem: GemmProblem, across: int) -> bool:
        _, n, k, l = problem.sizes
        is_small = max(across, l) <= _LARGEST_GRID and max(k, (l + 1) * n) <= slots.LARGEST_COUNT
        can_store = problem.is_basic or slots.can_fuse(problem)
        return is_small and can_store and k % K_GRANULE == 0 and _addends(problem) <= MAX_WARPS

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        (m, n, k, l), (tokens, weights) = problem.sizes, self.tile
        across = ceil_div(n, ATOM_ROWS) * ATOM_ROWS // weights
        if m > (MOST_GROUPED_ROWS if problem.groups else MOST_ROWS) or not self._fits(problem, across):
            return None
        tiles, matrices = l * ceil_div(m, tokens), l
        if problem.groups:
            matrices = math.ceil(grouped.likely_experts(Groups(l, m, tokens)))
            tiles = m // _addends(problem) if problem.groups.choices else matrices + (m - 1) // tokens
        row = f"{'grouped ' * self.gemm.is_fused}gemv fp{problem.b.number.bits} {tokens}x{weights}"
        counts = (
            tiles * across,
            _addends(problem),
            ceil_div(k, TILE_K),
            min(ceil_div(m, matrices if problem.groups else 1), tokens),
        )
        options = _options(row, *counts, matrices * operands.weight_bytes(problem), device)
        has_a_launch = self.before or problem.epilogue.amax == Amax.FRESH
        return cost.total(
            options, [cost.of_a_pass(3 * m * k, "gemv, a launch before")] * bool(has_a_launch), device
        )

    def plan(self, problem: GemmProblem, slices: int, device: Device) -> Plan:
        tokens = operands.rewritten(grouped.without_groups(problem), self.before, NATURAL_ORDER)
        first = tokens.launches or [(ClearConfig(), AT.amax, NULL)] * (problem.epilogue.amax == Amax.FRESH)
        finish, work = slots.finish(problem, tokens.affine), _work(problem, slices, not first)
        gemm = (self.gemm, tokens.matrix, slots.weights(problem), finish, slots.sizes(problem), work)
        return Launches(device, [*first, gemm], tokens.workspace_bytes)
