"""Ragged groups: a pass over A unless it can stay, a table of tiles, and the product."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, GroupedProblem, Problem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import groups as grouping
from gemm_amax._routes import ragged_costs, streaming
from gemm_amax._routes.slots import AT, NULL
from gemm_amax._routes.sm90 import costs, rows, wide
from gemm_amax_kernels.config.formats import BF16, E4M3, FORMATS, MXFP4_16, Format, Number, ceil_div
from gemm_amax_kernels.config.grouped import (
    Groups,
    InPlaceConfig,
    NarrowConfig,
    NarrowFastConfig,
    RaggedConfig,
    RaggedWideConfig,
    Work,
)
from gemm_amax_kernels.config.narrow import TILE_WEIGHTS
from gemm_amax_kernels.config.passes import ClearConfig, TableConfig, TileList, TokensConfig
from gemm_amax_kernels.config.rows import RowsConfig
from gemm_amax_kernels.config.weights import STEP_K, ScaledWeights

_WORD_BYTES = 4


def _all_rows(problem: GroupedProblem) -> Problem:
    """For the pass over A, which knows nothing of groups."""
    sizes, epilogue = (
        problem.sizes and problem.sizes._replace(l=1),
        problem.epilogue._replace(amax=Amax.UNWANTED),
    )
    return Problem(sizes, problem.strides, problem.a, problem.b, epilogue)


def _across(n: int) -> int:
    return grouping.patches(n, TILE_WEIGHTS)


class _Ragged(Route[GroupedProblem]):
    problem_type = GroupedProblem
    formats: Sequence[Format] = tuple(FORMATS.values())

    @abstractmethod
    def _gemms(self, weights: ScaledWeights) -> Sequence[RaggedConfig]: ...

    @abstractmethod
    def _rewrites(self, problem: Problem) -> bool: ...

    @abstractmethod
    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens: ...

    def _all_gemms(self) -> list[KernelConfig]:
        kinds = [ScaledWeights(format.blocking, format.element) for format in self.formats]
        return [config for kind in kinds for config in self._gemms(kind)]

    def _choose(self, problem: GroupedProblem, device: Device) -> tuple[float, Any, Groups]:
        """The time is the least with no handicap: slow memory delays the other routes too."""
        (m, n, k, experts), dense, options = problem.sizes, _all_rows(problem), []
        line = problem.strides.b.line
        for config in self._gemms(streaming.weights(dense)):
            groups = Groups(experts, m, streaming.parts(dense), config.tile_tokens)
            time = ragged_costs.time(config, groups, _across(n), ceil_div(k, STEP_K), line, device.sm_count)
            rank = time * ragged_costs.handicap(config, groups, n, line, time, device)
            options.append((rank, time, config, groups))
        _, _, config, groups = min(options, key=lambda option: option[0])
        return min(option[1] for option in options), config, groups

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        (m, n, k, experts), dense = problem.sizes, _all_rows(problem)
        time, _, groups = self._choose(problem, device)
        counts = ((experts + 1) * n, m * groups.parts, groups.most_tiles * _across(n))
        if (
            not grouping.has_whole_runs(problem)
            or max(counts) > grouping.LARGEST_COUNT
            or not streaming.fits(dense)
        ):
            return NEVER
        return time + (costs.rewriting(m * k * (problem.a.number.bits + 16)) if self._rewrites(dense) else 0)

    def _product(
        self, problem: GroupedProblem, device: Device, tokens: rows.Tokens, groups_at: int
    ) -> Launch:
        _, config, groups = self._choose(problem, device)
        across = _across(problem.sizes.n)
        work = Work(
            min(groups.most_tiles * across, device.sm_count * config.ctas_per_sm),
            across,
            groups.parts,
            tokens.strides.line,
            tokens.strides,
            problem.strides.b,
            grouping.pitches(problem),
        )
        # The tokens' scales are applied even if the terms are not active.
        terms = tokens.terms._replace(active=int(problem.epilogue.has_terms))
        finish = (terms, problem.activation, grouping.target(problem))
        return config, tokens.address, AT.b, AT.sfb, groups_at, *finish, problem.sizes, work


def _listing_tiles(config: TokensConfig | RowsConfig) -> KernelConfig:
    return dataclasses.replace(config, lists_tiles=True)


def _opening(tokens: rows.Tokens, listing: Launch) -> Launch:
    """Any pass over A does the table's work too."""
    if not tokens.launches:
        return listing
    ((config, *arguments, _),) = tokens.launches
    return _listing_tiles(config), *arguments, TileList(*listing[1:])


class _AfterAnOpening(_Ragged):
    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        dense, (_, _, groups) = _all_rows(problem), self._choose(problem, device)
        tokens = self._tokens(dense, device)
        table = WORKSPACE + tokens.workspace_bytes
        opening = _opening(tokens, grouping.listing(table, groups))
        launches = [opening, self._product(problem, device, tokens, table)]
        return Launches(device, launches, tokens.workspace_bytes + groups.table_bytes)


class RaggedInPlace(_Ragged):
    def serves(self, problem: GroupedProblem) -> bool:
        return problem.a == wide.IN_PLACE

    def _gemms(self, weights: ScaledWeights) -> Sequence[RaggedConfig]:
        return [InPlaceConfig(weights, 8, two_crews=two_crews) for two_crews in (False, True)]

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        return [ClearConfig(), *self._gemms(streaming.weights(_all_rows(problem)))]

    def all_kernels(self) -> list[KernelConfig]:
        return [ClearConfig(), *self._all_gemms()]

    def _rewrites(self, problem: Problem) -> bool:
        return False

    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens:
        return wide.tokens(problem, BF16, device)

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        fits = self._choose(problem, device)[2].table_bytes <= InPlaceConfig.table_bytes
        return super().estimate(problem, device) if fits else NEVER

    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        product = self._product(problem, device, self._tokens(_all_rows(problem), device), grouping.ENDS)
        _, config, groups = self._choose(problem, device)
        tiles, across = grouping.likely_tiles(groups), _across(problem.sizes.n)
        waves = ragged_costs.count_waves(config, tiles, across, device.sm_count)
        claims = WORKSPACE if waves > ragged_costs.FEW_WAVES else NULL
        clearing = [(ClearConfig(), AT.amax, claims)] if problem.epilogue.amax or claims else []
        launches = [*clearing, (*product, claims, int(problem.follows_a_product))]
        return Launches(device, launches, _WORD_BYTES if claims else 0)


class RaggedNarrow(_AfterAnOpening):
    def __init__(self, portable: bool = False) -> None:
        self._portable = portable

    def _gemms(self, weights: ScaledWeights) -> Sequence[RaggedConfig]:
        if self._portable:
            return [NarrowConfig(weights, tile, portable=True) for tile in (8, 16, 32)]
        return [
            *(NarrowConfig(weights, tile) for tile in (8, 16, 32, 48, 64)),
            NarrowConfig(weights, 8, two_crews=True),
        ]

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        dense = _all_rows(problem)
        return [_listing_tiles(streaming.reordering(dense)), *self._gemms(streaming.weights(dense))]

    def all_kernels(self) -> list[KernelConfig]:
        passes = [each for each in streaming.all_reorderings() if each.source != MXFP4_16]
        return [*map(_listing_tiles, passes), *self._all_gemms()]

    def _rewrites(self, problem: Problem) -> bool:
        return True

    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens:
        return streaming.rewrite(problem)

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        has_large_groups = problem.sizes.m > streaming.MOST_PORTABLE_ROWS * problem.sizes.l
        return NEVER if self._portable and has_large_groups else super().estimate(problem, device)


class RaggedWide(_AfterAnOpening):
    operand: Number = BF16

    def serves(self, problem: GroupedProblem) -> bool:
        stored = rows.stored(tuple(self.formats))
        takes_a = problem.a in stored or (problem.a == wide.IN_PLACE and self.operand == BF16)
        return problem.has_ends and takes_a and problem.b in stored

    def _gemms(self, weights: ScaledWeights) -> Sequence[RaggedConfig]:
        return [RaggedWideConfig(weights, operand=self.operand)]

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        dense = _all_rows(problem)
        opening = (
            _listing_tiles(rows.config(dense.a, self.operand)) if self._rewrites(dense) else TableConfig()
        )
        return [opening, *self._gemms(streaming.weights(dense))]

    def all_kernels(self) -> list[KernelConfig]:
        passes = [rows.config(a, self.operand) for a in rows.stored(tuple(self.formats))]
        return [TableConfig(), *map(_listing_tiles, passes), *self._all_gemms()]

    def _rewrites(self, problem: Problem) -> bool:
        return problem.a != wide.IN_PLACE

    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens:
        return wide.tokens(problem, self.operand, device)


class RaggedFast(RaggedWide):
    operand = E4M3
    formats = rows.FOLDABLE

    def _gemms(self, weights: ScaledWeights) -> Sequence[RaggedConfig]:
        return [
            *(NarrowFastConfig(weights, two_crews=two) for two in (False, True)),
            *super()._gemms(weights),
        ]

    def serves(self, problem: GroupedProblem) -> bool:
        return problem.fast and super().serves(problem)
