"""`gemm` with an activation or an `out_format`, for many rows: as the wide or the folding route has it."""

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import GroupedProblem, Problem
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes import groups as grouping
from gemm_amax._routes import streaming
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import dense, folding, rows, wide
from gemm_amax_kernels.config.arguments import Bytes, Strides
from gemm_amax_kernels.config.formats import BF16, E4M3
from gemm_amax_kernels.config.fused import FusedDenseConfig, FusedWideConfig
from gemm_amax_kernels.config.rows import NATURAL_ORDER, RowsOutput
from gemm_amax_kernels.config.weights import ScaledWeights
from gemm_amax_kernels.config.wide import TILE_TOKENS


def _bare(problem: GroupedProblem) -> Problem:
    """The same product with a plain C."""
    epilogue = problem.epilogue._replace(output=BF16)
    return Problem(problem.sizes, problem.strides, problem.a, problem.b, epilogue, problem.fast)


class _Fused(Route[GroupedProblem]):
    problem_type = GroupedProblem
    bare: Route[Problem]

    def serves(self, problem: GroupedProblem) -> bool:
        return not problem.has_ends and self.bare.serves(_bare(problem))

    def estimate(self, problem: GroupedProblem, device: Device) -> float:
        fits = grouping.has_whole_runs(problem) and max(problem.sizes) <= grouping.LARGEST_COUNT
        return self.bare.estimate(_bare(problem), device) if fits else NEVER


class FusedWide(_Fused):
    bare: wide.Wide | wide.WideFast = wide.Wide()

    def _gemms(self, weights: ScaledWeights) -> list[KernelConfig]:
        return [FusedWideConfig(weights, tile, self.bare.operand) for tile in TILE_TOKENS]

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        bare = _bare(problem)
        return [*wide.passes(bare, self.bare.operand), *self._gemms(streaming.weights(bare))]

    def all_kernels(self) -> list[KernelConfig]:
        kinds = [ScaledWeights(format.blocking, format.element) for format in self.bare.formats]
        return [config for kind in kinds for config in self._gemms(kind)]

    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        bare = _bare(problem)
        tokens, tile, work, shares = ready = self.bare.prepare(bare, device)
        config = FusedWideConfig(streaming.weights(bare), tile, self.bare.operand)
        terms = tokens.terms._replace(active=int(problem.epilogue.has_terms))
        finish = (terms, problem.activation, grouping.target(problem))
        return ready.plan(
            bare, device, (config, tokens.address, AT.b, AT.sfb, *finish, bare.sizes, work, shares)
        )


class FusedFast(FusedWide):
    bare = wide.WideFast()


class FusedFolding(_Fused):
    bare = folding.Folding()

    def kernels(self, problem: GroupedProblem) -> list[KernelConfig]:
        return [*folding.passes(_bare(problem)), FusedDenseConfig()]

    def all_kernels(self) -> list[KernelConfig]:
        return [FusedDenseConfig()]

    def plan(self, problem: GroupedProblem, device: Device) -> Plan:
        bare, sizes = _bare(problem), problem.sizes
        launches, tokens, a_strides, terms, used = rows.rewrite(bare, NATURAL_ORDER, E4M3, device.sm_count)
        b_strides = Strides(a_strides.line, Bytes(sizes.n * a_strides.line))
        folded = RowsOutput(WORKSPACE + used, WORKSPACE + used + b_strides.batch, NATURAL_ORDER)
        finish = (terms, problem.activation, grouping.target(problem))
        _, schedule = dense.schedule(sizes, folding.TILING, device)
        launches = [
            *folding.fold_weights(bare, launches, 0, sizes.n, folded, device),
            (FusedDenseConfig(), tokens, *folded[:2], *finish, sizes, a_strides, b_strides, schedule),
        ]
        return Launches(device, launches, used + b_strides.batch + 4 * sizes.n)
