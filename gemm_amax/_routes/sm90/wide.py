"""The routes for many rows of A: B is read as it is stored, and decoded or folded in registers."""

import functools
from typing import ClassVar, NamedTuple

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, Operand, Problem, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import costs, rows, wide_costs
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, FORMATS, OUTPUTS, Format, Number
from gemm_amax_kernels.config.rows import NATURAL_ORDER
from gemm_amax_kernels.config.weights import ScaledWeights
from gemm_amax_kernels.config.wide import PAIR, TILE_TOKENS, Shares, WideConfig, Work, partial_bytes

IN_PLACE = Operand(BF16)


@functools.cache
def _gemm(b: Operand, tile_tokens: int, operand: Number) -> WideConfig:
    assert b.blocking
    return WideConfig(ScaledWeights(b.blocking, b.number), tile_tokens, operand)


def passes(problem: Problem, operand: Number) -> list[KernelConfig]:
    return [] if problem.a == IN_PLACE else [rows.config(problem.a, operand)]


def tokens(problem: Problem, operand: Number, device: Device) -> rows.Tokens:
    """A plain A is contiguous, so either way a line of the result holds nothing but its token."""
    if problem.a == IN_PLACE:
        return rows.Tokens([], AT.a, problem.strides.a, slots.terms(problem.epilogue), 0)
    order = NATURAL_ORDER if operand == BF16 else problem.blocking.bits
    return rows.rewrite(problem, order, operand, device.sm_count)


class Prepared(NamedTuple):
    """All of a plan but the kernel, whose epilogue may differ."""

    tokens: rows.Tokens
    tile: int
    work: Work
    shares: Shares

    def plan(self, problem: Problem, device: Device, gemm: Launch) -> Plan:
        before, partials = self.tokens.launches, self.shares.sharers * PAIR * partial_bytes(self.tile)
        cleared = AT.amax if problem.epilogue.amax == Amax.FRESH and not before else 0
        return Launches(device, [*before, gemm], self.tokens.workspace_bytes + partials, cleared)


class _Wide(Route[Problem]):
    problem_type = Problem
    takes_a_bound = True
    operand: ClassVar[Number]
    formats: ClassVar[tuple[Format, ...]]

    def serves(self, problem: Problem) -> bool:
        """Asking for a tile or a cluster shape is asking for the dense kernel."""
        takes_a = problem.a in rows.sources(self.formats) or (problem.a == IN_PLACE and self.operand == BF16)
        takes_b = problem.b in rows.stored(self.formats)
        return takes_a and takes_b and problem.epilogue.output != E2M1 and problem.tiling == Tiling()

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [
            *passes(problem, self.operand),
            *(_gemm(problem.b, tile, self.operand) for tile in TILE_TOKENS),
        ]

    def all_kernels(self) -> list[KernelConfig]:
        gemms = [_gemm(b, tile, self.operand) for b in rows.stored(self.formats) for tile in TILE_TOKENS]
        return [*(rows.config(a, self.operand) for a in rows.sources(self.formats)), *gemms]

    def _choose(self, problem: Problem, device: Device) -> wide_costs.Choice:
        epilogue = problem.epilogue
        kind = (self.operand.bits, problem.b.number.bits, epilogue.output.bits, bool(epilogue.amax))
        return wide_costs.choose(problem.sizes, kind, device.sm_count)

    def estimate(self, problem: Problem, device: Device) -> float:
        m, _, k, l = problem.sizes
        if l * m > rows.LARGEST_COUNT:
            return NEVER
        if problem.a == IN_PLACE:
            before = wide_costs.CLEARING if problem.epilogue.amax == Amax.FRESH else 0.0
        else:
            before = costs.rewriting(l * m * k * (problem.a.number.bits + self.operand.bits))
        return before + self._choose(problem, device).time

    def prepare(self, problem: Problem, device: Device) -> Prepared:
        strides, source = problem.strides, tokens(problem, self.operand, device)
        _, tile, shares = self._choose(problem, device)
        output, partials = OUTPUTS.index(problem.epilogue.output), WORKSPACE + source.workspace_bytes
        work = Work(output, source.strides.line, partials, source.strides, strides.b, strides.c)
        return Prepared(source, tile, work, shares)

    def plan(self, problem: Problem, device: Device) -> Plan:
        source, tile, work, shares = ready = self.prepare(problem, device)
        buffers = (source.address, AT.b, AT.sfb, AT.c, slots.amax(problem.epilogue), source.terms)
        gemm = (_gemm(problem.b, tile, self.operand), *buffers, slots.sizes(problem), work, shares)
        return ready.plan(problem, device, gemm)


class Wide(_Wide):
    operand = BF16
    formats = tuple(FORMATS.values())


class WideFast(_Wide):
    operand = E4M3
    formats = rows.FOLDABLE

    def serves(self, problem: Problem) -> bool:
        return problem.fast and super().serves(problem)
