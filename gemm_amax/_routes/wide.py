"""The route for many rows of A: B is read as it is stored, and decoded or folded in registers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core import cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, GemmProblem, Tiling
from gemm_amax._core.route import Candidate
from gemm_amax._routes import grouped, operands, slots, stream_k
from gemm_amax._routes.stream_k import Grid
from gemm_amax_kernels.config.arguments import Bytes
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, MXFP8, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.passes import TokensConfig
from gemm_amax_kernels.config.rows import RowsConfig
from gemm_amax_kernels.config.schedulers import Scheduler, StreamKWork, partial_bytes
from gemm_amax_kernels.config.weights import ScaledWeights
from gemm_amax_kernels.config.wide import (
    BF16_TILE_TOKENS,
    FRACTIONS_TILE_TOKENS,
    GROUPED_TILE_TOKENS,
    PAIR,
    TILE_K,
    TILE_TOKENS,
    TILE_WEIGHTS,
    WideConfig,
)


def candidates(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """Asking for a tile or a cluster shape is asking for the dense kernel."""
    is_fused = kind.epilogue.is_fused
    if kind.tiling != Tiling() or (kind.epilogue.output == E2M1 and not is_fused):
        return
    for mma in operands.mma_types(kind):
        name, weights = "wide" + " fast" * (mma == E4M3), operands.weights(kind)
        before, has_fractions = operands.wide_pass(kind, mma), weights.is_promoted
        weights = ScaledWeights(MXFP8, E4M3) if has_fractions else weights
        config = functools.partial(WideConfig, weights, operand=mma, has_fractions=has_fractions)
        if kind.groups:
            gemm = config(GROUPED_TILE_TOKENS, scheduler=Scheduler.GROUPED, epilogue=Epilogue.FUSED)
            yield grouped.Listed(f"grouped {name}", gemm, before)
            continue
        stores = _stores(kind)
        usual = BF16_TILE_TOKENS if mma == BF16 and not is_fused else TILE_TOKENS
        tiles = FRACTIONS_TILE_TOKENS[mma] if has_fractions else usual
        # A fused epilogue and outliers do not both fit beside the most accumulators.
        for tile in [each for each in tiles if each < 256 or not (is_fused and weights.has_outliers(mma))]:
            gemm = config(tile, epilogue=Epilogue.FUSED if is_fused else Epilogue.PLAIN)
            rows = (f"{name} fp{kind.b.number.bits}{'_block' * has_fractions} {tile}", *stores)
            yield StreamK(
                "fused " * is_fused + name,
                tile,
                gemm,
                operands.narrow_pass(kind) if gemm.reordered else before,
                rows,
            )


def _stores(kind: GemmProblem) -> list[str]:
    """The rows of the cost table for what the epilogue does beyond storing 16 bits."""
    bits = 16 if kind.epilogue.is_fused else kind.epilogue.output.bits
    return ["wide, amax"] * bool(kind.epilogue.amax) + [f"wide, {bits}-bit C"] * (bits != 16)


@functools.lru_cache(4096)  # many M have the same count of tiles
def _options(rows: tuple[str, ...], tile: int, grid: Grid, read: int, device: Device) -> list[cost.Option]:
    clusters, options = device.sm_count // PAIR, []
    for sharing, loop in stream_k.efforts(rows[0], tile, grid, clusters, read):
        stores = [cost.Effort(row, loop.waves, 0, tile, launches=0) for row in rows[1:]]
        options.append(((grid, sharing, clusters), [loop, *stores]))
    return cost.ranked(options, device)


@dataclass(frozen=True)
class StreamK:
    """With no pass `before` it, the kernel reads A where it lies."""

    name: str
    tile: int
    gemm: WideConfig
    before: RowsConfig | TokensConfig | None
    rows: tuple[str, ...]  # of the cost table
    takes_a_bound = True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.before, self.gemm] if self.before else [self.gemm]

    def least(self, problem: GemmProblem, device: Device) -> float:
        return cost.least(self.rows[0], problem.sizes, self.tile, device)

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        m, n, k, l = problem.sizes
        if l * m > operands.LARGEST_COUNT or (problem.epilogue.is_fused and not slots.can_fuse(problem)):
            return None
        if self.gemm.reordered and not operands.can_reorder(problem, l * m):
            return None
        tiles, pairs = ceil_div(m, self.tile), ceil_div(n, PAIR * TILE_WEIGHTS)
        grid = Grid(tiles, pairs, ceil_div(k, TILE_K), tiles * pairs * l)
        if self.before:
            before = [operands.rewriting(problem, l * m, self.gemm.operand)]
        else:
            before = [cost.Effort("wide, clearing amax")] * (problem.epilogue.amax == Amax.FRESH)
        options = _options(self.rows, self.tile, grid, l * operands.weight_bytes(problem), device)
        return cost.total(options, before, device)

    def plan(self, problem: GemmProblem, schedule: tuple, device: Device) -> Plan:
        """The schedule has the arguments of `share_out`, and then any count of chunks."""
        epilogue, shares = problem.epilogue, stream_k.share_out(*schedule[:3])
        tokens = operands.rewritten(problem, self.before, operands.order_for(self.gemm), device.sm_count)
        work = StreamKWork(
            tokens.strides.line, Bytes(WORKSPACE + tokens.workspace_bytes), shares, *schedule[3:]
        )
        finish = slots.finish(problem, tokens.terms(problem) if epilogue.is_fused else tokens.affine)
        gemm = (self.gemm, tokens.matrix, slots.weights(problem), finish, slots.sizes(problem), work)
        workspace_bytes = tokens.workspace_bytes + shares.sharers * PAIR * partial_bytes(self.tile)
        cleared = 0 if self.before else slots.amax_to_clear(epilogue)
        return Launches(device, [*tokens.launches, gemm], workspace_bytes, cleared)
