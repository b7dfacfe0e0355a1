"""The backward pass's dY·W: the narrow and the wide main loop, on a weight that is read the other way.

They take a bfloat16 A where it lies, and are chosen with the forward kernels' costs.
"""

from collections.abc import Iterator

from gemm_amax._core.problem import GemmProblem
from gemm_amax._core.route import Candidate
from gemm_amax._routes import grouped, narrow, wide
from gemm_amax_kernels.config.formats import FP8_BLOCK
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.narrow import STACKED_TILE_TOKENS
from gemm_amax_kernels.config.schedulers import Scheduler
from gemm_amax_kernels.config.weights import TransposedWeights
from gemm_amax_kernels.config.wide import GROUPED_TILE_TOKENS, TRANSPOSED_TILE_TOKENS, WideConfig


def candidates(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    if not kind.b.is_transposed:
        return
    weights = TransposedWeights(kind.blocking, kind.b.number)
    if not kind.groups:
        for tile in TRANSPOSED_TILE_TOKENS:
            row = f"wide fp{weights.bits} {tile}"
            yield wide.StreamK("wide, transposed", tile, WideConfig(weights, tile), None, (row,))
        return
    # Two CTAs of 32 tokens lack the registers for float32 scales.
    for tile in (64,) if kind.blocking == FP8_BLOCK else (32, 64):
        yield grouped.Listed("grouped narrow, transposed", narrow.grouped_config(weights, tile), None)
    gemm = WideConfig(weights, GROUPED_TILE_TOKENS, scheduler=Scheduler.GROUPED, epilogue=Epilogue.FUSED)
    yield grouped.Listed("grouped wide, transposed", gemm, None)


def on_mma_sync(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    """For any GPU. One matrix is left to cuBLAS."""
    if kind.b.is_transposed and kind.groups:
        gemm = narrow.grouped_config(TransposedWeights(kind.blocking, kind.b.number), 32, portable=True)
        yield grouped.Listed("grouped narrow, mma.sync, transposed", gemm, None)


def on_sm100(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    yield from on_mma_sync(kind)
    if kind.b.is_transposed and kind.groups:
        weights = TransposedWeights(kind.blocking, kind.b.number)
        gemm = narrow.grouped_config(weights, STACKED_TILE_TOKENS, portable=True, stacked=True)
        yield grouped.Listed("grouped stacked, transposed", gemm, None)
