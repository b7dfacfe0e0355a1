"""Ragged groups, in three launches: a pass over A unless it can stay, a table of tiles, and the product."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, GroupedProblem, Problem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import groups as grouping
from gemm_amax._routes import streaming
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import costs, rows, wide, wide_costs
from gemm_amax_kernels.common.formats import (
    BF16,
    E4M3,
    FORMATS,
    K_GRANULE,
    Format,
    Number,
    ceil_div,
)
from gemm_amax_kernels.common.weights import STEP_K, ScaledWeights
from gemm_amax_kernels.ragged.config import (
    LANE_COLUMNS,
    Groups,
    NarrowConfig,
    RaggedConfig,
    RaggedWideConfig,
    TableConfig,
    Work,
)
from gemm_amax_kernels.streaming.config import TILE_TOKENS, TILE_WEIGHTS

_EPILOGUE = 0.012  # µs for each line of a tile: a guess, from the wide kernel's direct stores


def _all_rows(problem: GroupedProblem) -> Problem:
    """For the pass over A, which knows nothing of groups."""
    sizes, epilogue = (
        problem.sizes and problem.sizes._replace(l=1),
        problem.epilogue._replace(amax=Amax.UNWANTED),
    )
    return Problem(sizes, problem.strides, problem.a, problem.b, epilogue)


def _patches(n: int, cluster: int) -> int:
    return grouping.patches(n, cluster * TILE_WEIGHTS)


class _Ragged(Route[GroupedProblem]):
    problem_type = GroupedProblem
    formats: Sequence[Format] = tuple(FORMATS.values())

    @abstractmethod
    def _steps(self, weights: ScaledWeights) -> dict[RaggedConfig, float]:
        """The kernels, each with the µs that the dense kernel with its main loop takes for a step."""

    @abstractmethod
    def _pass(self, problem: Problem) -> list[KernelConfig]: ...

    @abstractmethod
    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens: ...

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        dense = _all_rows(problem)
        return [*self._pass(dense), TableConfig(), *self._steps(streaming.weights(dense))]

    def all_kernels(self) -> list[KernelConfig]:
        kinds = [ScaledWeights(format.blocking, format.element) for format in self.formats]
        return [TableConfig(), *(config for kind in kinds for config in self._steps(kind))]

    def _choose(self, problem: GroupedProblem, device: Device) -> tuple[float, Any, Groups]:
        (m, n, k, experts), dense, options = problem.sizes, _all_rows(problem), []
        for config, step in self._steps(streaming.weights(dense)).items():
            groups = Groups(experts, m, streaming.parts(dense), config.tile_tokens)
            waves = math.ceil(
                grouping.likely_tiles(groups) * _patches(n, config.cluster) * config.cluster / device.sm_count
            )
            options.append(
                (waves * (ceil_div(k, STEP_K) * step + config.tile_tokens * _EPILOGUE), config, groups)
            )
        return min(options, key=lambda option: option[0])

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        (m, n, k, experts), dense = problem.sizes, _all_rows(problem)
        time, _, groups = self._choose(problem, device)
        counts = ((experts + 1) * n, m * groups.parts, groups.most_tiles * _patches(n, 1))
        granule = (K_GRANULE if problem.out_format else LANE_COLUMNS) << problem.activation.is_gated
        if n % granule or max(counts) > grouping.LARGEST_COUNT or not streaming.fits(dense):
            return NEVER
        return time + (costs.rewriting(m * k * (problem.a.number.bits + 16)) if self._pass(dense) else 0)

    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        sizes, tokens = problem.sizes, self._tokens(_all_rows(problem), device)
        _, config, groups = self._choose(problem, device)
        patches, table = _patches(sizes.n, config.cluster), WORKSPACE + tokens.workspace_bytes
        work = Work(
            min(groups.most_tiles * patches, max(1, device.sm_count * config.ctas_per_sm // config.cluster)),
            patches,
            groups.parts,
            tokens.strides.line,
            tokens.strides,
            problem.strides.b,
            grouping.pitches(problem),
        )
        finish = (tokens.terms, problem.activation, grouping.target(problem))
        product = (config, tokens.address, AT.b, AT.sfb, table, *finish, sizes, work)
        launches = [*tokens.launches, grouping.listing(table, groups), product]
        return Launches(device, launches, tokens.workspace_bytes + groups.table_bytes)


class RaggedNarrow(_Ragged):
    def __init__(self, portable: bool = False) -> None:
        self._portable = portable

    def _steps(self, weights: ScaledWeights) -> dict[RaggedConfig, float]:
        tiles = [tile for tile in TILE_TOKENS if tile <= 32 or not self._portable]
        return {
            NarrowConfig(weights, tile, portable=self._portable): costs.STREAMING[tile][1] for tile in tiles
        }

    def _pass(self, problem: Problem) -> list[KernelConfig]:
        return [streaming.tokens(problem)]

    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens:
        return streaming.rewrite(problem)

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        has_large_groups = problem.sizes.m > streaming.MOST_PORTABLE_ROWS * problem.sizes.l
        return NEVER if self._portable and has_large_groups else super().estimate(problem, device)


class RaggedWide(_Ragged):
    operand: Number = BF16

    def serves(self, problem: GroupedProblem) -> bool:
        stored = rows.stored(tuple(self.formats))
        return problem.b in stored and (
            problem.a in stored or (problem.a == wide.IN_PLACE and self.operand == BF16)
        )

    def _steps(self, weights: ScaledWeights) -> dict[RaggedConfig, float]:
        bits = self.operand.bits, weights.element.bits
        return {
            RaggedWideConfig(weights, tile, self.operand): wide_costs.step_time(bits, tile)
            for tile in (160, 256)
        }

    def _pass(self, problem: Problem) -> list[KernelConfig]:
        return wide.passes(problem, self.operand)

    def _tokens(self, problem: Problem, device: Device) -> rows.Tokens:
        return wide.tokens(problem, self.operand, device)


class RaggedFast(RaggedWide):
    operand = E4M3
    formats = rows.FOLDABLE

    def serves(self, problem: GroupedProblem) -> bool:
        return problem.fast and super().serves(problem)
