"""The route for few rows of A: B is read as it is stored and decoded in registers, and a cluster splits K."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import Launches
from api_base.occupancy import resident_clusters
from gemm_amax._core import cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Amax, GemmProblem, Tiling
from gemm_amax._core.route import Candidate
from gemm_amax._routes import grouped, operands, slots
from gemm_amax_kernels.config.formats import BF16, E4M3, Number, ceil_div
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.narrow import (
    FAST_TILE_TOKENS,
    IN_PLACE_TILE_TOKENS,
    MAX_SPLITS,
    PORTABLE_TILE_TOKENS,
    STACKED_TILE_TOKENS,
    TILE_TOKENS,
    TILE_WEIGHTS,
    NarrowConfig,
)
from gemm_amax_kernels.config.schedulers import Scheduler, SplitKWork
from gemm_amax_kernels.config.weights import TILE_K, DeepSpeedWeights, ScaledWeights

# Each tile of tokens decodes B again. Beyond this it should be quicker to decode it once, for cuBLAS.
_MOST_ROWS_ON_MMA_SYNC = 128
_DEEPSPEED_TILES = (8, 16, 32, 64, 128)  # It has no GEMV kernel.
grouped_config = functools.partial(NarrowConfig, scheduler=Scheduler.GROUPED, epilogue=Epilogue.FUSED)


def candidates(kind: GemmProblem, mma_sync: bool = False) -> Iterator[Candidate[GemmProblem]]:
    if kind.b.deepspeed:
        decoder = DeepSpeedWeights(kind.b.deepspeed.byte)
        for tile in () if mma_sync else _DEEPSPEED_TILES:
            gemm = NarrowConfig(decoder, tile, kind.a.number)
            yield SplitK("narrow deepspeed", tile, gemm, None)
    elif not kind.is_basic:
        yield from _grouped_on_mma_sync(kind) if mma_sync else _grouped(kind)
    # Asking for a tile or a cluster shape is asking for the dense kernel.
    elif (
        kind.a.k_major and kind.b.k_major and kind.tiling == Tiling() and not (mma_sync and kind.a.rounded_to)
    ):
        weights, suffix = operands.weights(kind), ", mma.sync" * mma_sync
        tiles, most = (PORTABLE_TILE_TOKENS, _MOST_ROWS_ON_MMA_SYNC) if mma_sync else (TILE_TOKENS, math.inf)
        operand = operands.exact_type(kind)
        for tile in (
            each for each in _for_its_type(kind, tiles) if _has_the_registers(weights, operand, each)
        ):
            gemm = NarrowConfig(weights, tile, operand, portable=mma_sync)
            yield SplitK(f"narrow{suffix}", tile, gemm, operands.narrow_pass(kind), most)
        for tile in IN_PLACE_TILE_TOKENS if kind.a == operands.IN_PLACE else ():
            gemm = NarrowConfig(weights, tile, portable=mma_sync, in_place=True)
            yield SplitK(f"narrow in place{suffix}", tile, gemm, None, IN_PLACE_TILE_TOKENS[-1])


def _for_its_type(kind: GemmProblem, tiles: Sequence[int]) -> list[int]:
    """float16 is rarer, and has fewer kernels to compile. Promoted sums take twice the registers."""
    kept = [tile for tile in tiles if operands.exact_type(kind) == BF16 or tile in (16, 32, 64, 128)]
    return [tile for tile in kept if tile not in (48, 128) or not operands.weights(kind).is_promoted]


def _has_the_registers(weights: ScaledWeights, operand: Number, tile: int) -> bool:
    """Outliers would spill beside two consumer groups, and fp8's beside the most accumulators."""
    return not weights.has_outliers(operand) or 16 < tile <= (64 if weights.bits == 8 else 128)


def on_mma_sync(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """For any GPU: with no wgmma, and within SM120's shared memory."""
    return candidates(kind, mma_sync=True)


def _grouped(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """Of the narrow kernels, only these have the fused epilogue. So they also take a product with no groups.

    A paired one has two consumer groups in a CTA, in place of two CTAs on an SM.
    """
    weights, reordering = operands.weights(kind), operands.narrow_pass(kind)
    pairings = ((False, ""), (True, " paired"))
    for paired, suffix in pairings if kind.a == operands.IN_PLACE else ():
        gemm = grouped_config(weights, 8, in_place=True, paired=paired)
        yield grouped.InPlace(f"grouped narrow in place{suffix}", gemm)
    operand = operands.exact_type(kind)
    # With outliers, two CTAs of 16 or 32 tokens would lack the registers.
    for tile in (8, 64) if weights.has_outliers(operand) else _for_its_type(kind, (8, 16, 32, 48, 64)):
        yield grouped.Listed("grouped narrow", grouped_config(weights, tile, operand), reordering)
    if operand == BF16:
        yield grouped.Listed("grouped narrow paired", grouped_config(weights, 8, paired=True), reordering)
    for paired, suffix in pairings if kind.groups and E4M3 in operands.mma_types(kind) else ():
        gemm = grouped_config(weights, FAST_TILE_TOKENS, E4M3, paired=paired)
        yield grouped.Listed(f"grouped narrow fast{suffix}", gemm, operands.rows_pass(kind.a, E4M3))


def _grouped_on_mma_sync(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    weights, operand = operands.weights(kind), operands.exact_type(kind)
    tiles = [8] if weights.has_outliers(operand) else _for_its_type(kind, (8, 16, 32))
    if weights.is_promoted and operand != BF16:  # 32 tokens would lack the registers
        tiles = [16]
    most_rows = math.inf if kind.groups else _MOST_ROWS_ON_MMA_SYNC
    for tile in () if kind.a.rounded_to else tiles:
        gemm = grouped_config(weights, tile, operand, portable=True)
        yield grouped.Listed("grouped narrow, mma.sync", gemm, operands.narrow_pass(kind), most_rows)


def stacked(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """For large groups on SM100. SM120's tensor cores are no quicker than shared memory is without it."""
    weights = operands.weights(kind) if kind.groups and not kind.a.rounded_to else None
    if weights and not weights.is_promoted and operands.exact_type(kind) == BF16:
        gemm = grouped_config(weights, STACKED_TILE_TOKENS, portable=True, stacked=True)
        yield grouped.Listed("grouped stacked", gemm, operands.narrow_pass(kind))


@functools.cache
def _resident_clusters(device: Device) -> list[int]:
    return [resident_clusters(device, (splits, 1)) for splits in range(1, MAX_SPLITS + 1)]


@functools.lru_cache(4096)  # many M have the same count of tiles
def splits_of_k(
    row: str, tiles: int, k_tiles: int, tokens: int, read: int, device: Device, most: int = MAX_SPLITS
) -> list[cost.Option]:
    """Each size of cluster that the device has room for."""
    options = []
    for splits, clusters in enumerate(_resident_clusters(device)[: min(k_tiles, most)], 1):
        if clusters:
            waves, own = ceil_div(tiles, clusters), ceil_div(k_tiles, splits)
            effort = cost.Effort(row, waves, own, tokens, waves * (splits > 1), waves * splits, read)
            options.append((splits, [effort]))
    return cost.ranked(options, device)


def splits_of(problem: GemmProblem, row: str, tile: int, reordered: int, device: Device) -> list[cost.Option]:
    """`reordered` counts the tokens that the kernel brings into order by itself."""
    m, n, k, l = problem.sizes
    tiles = ceil_div(m, tile) * ceil_div(n, TILE_WEIGHTS) * l
    return splits_of_k(row, tiles, ceil_div(k, TILE_K), reordered, l * operands.weight_bytes(problem), device)


@dataclass(frozen=True)
class SplitK:
    """With no pass `before` it, the kernel reads A where it lies."""

    name: str
    tile: int
    gemm: NarrowConfig
    before: KernelConfig | None
    most_rows: float = math.inf
    takes_a_bound = True

    @property
    def kernels(self) -> list[KernelConfig]:
        return [self.before, self.gemm] if self.before else [self.gemm]

    def _fits(self, problem: GemmProblem) -> bool:
        m, n, k, l = problem.sizes
        if not self.before:
            return not problem.b.deepspeed or operands.fits_deepspeed(problem)
        # With a tiny K, the padding of the tokens could outgrow the dense route's workspace.
        is_wasteful = m * operands.reordered_line(problem) > 2 * (m + n) * k
        has_no_rival = problem.precision == "invariant" or self.gemm.weights.is_promoted
        return (has_no_rival or not is_wasteful) and operands.can_reorder(problem, l * m)

    def least(self, problem: GemmProblem, device: Device) -> float:
        if problem.sizes.m > self.most_rows:
            return math.inf
        return cost.least(f"{self.name} {self.tile}", problem.sizes, self.tile, device)

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        m, _, k, l = problem.sizes
        if m > self.most_rows or not self._fits(problem):
            return None
        reordered = 0 if self.before or problem.b.deepspeed else m
        before = [cost.of_a_pass(3 * l * m * k, f"{self.name}, reading A")]
        if not self.before and problem.epilogue.amax == Amax.FRESH:
            before.append(cost.Effort(f"{self.name}, clearing amax"))
        return cost.total(
            splits_of(problem, f"{self.name} {self.tile}", self.tile, reordered, device), before, device
        )

    def plan(self, problem: GemmProblem, splits: int, device: Device) -> Plan:
        tokens, deepspeed = (
            operands.rewritten(problem, self.before, operands.order_for(self.gemm)),
            problem.b.deepspeed,
        )
        work = SplitKWork(splits, deepspeed.run if deepspeed else 0)
        finish = slots.finish(problem, tokens.affine)
        gemm = (self.gemm, tokens.matrix, slots.weights(problem), finish, slots.sizes(problem), work)
        cleared = 0 if self.before else slots.amax_to_clear(problem.epilogue)
        return Launches(device, [*tokens.launches, gemm], tokens.workspace_bytes, cleared)
