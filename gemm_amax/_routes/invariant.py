"""`precision="invariant"`: those kernels and schedules that add a row's products in one and the same order.

K is cut into chunks, whose count follows from N and K. A chunk is one chain of MMAs in the narrow loop's
order, and the chunks' sums are added from the first to the last. The narrow kernel gives each chunk to a CTA
of its cluster, and the wide one takes them in turn. With groups or a fused epilogue there is one chunk.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._core import cost
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import GemmProblem
from gemm_amax._core.route import Candidate
from gemm_amax._routes import narrow, stream_k, wide
from gemm_amax_kernels.config.formats import ceil_div
from gemm_amax_kernels.config.weights import TILE_K, TILE_WEIGHTS
from gemm_amax_kernels.config.wide import CHUNKED_TILE_TOKENS


def candidates(kind: GemmProblem, mma_sync: bool = False) -> Iterator[Candidate[GemmProblem]]:
    """Two consumer groups would take the k-tiles in turn."""
    offered: list[Any] = [*narrow.candidates(kind, mma_sync)]
    serial = [each for each in offered if each.gemm.consumer_groups == 1]
    for each in serial:
        unlimited = each if each.gemm.in_place else dataclasses.replace(each, most_rows=math.inf)
        yield InOrder(unlimited, serial[0].gemm.ctas_per_sm) if each.gemm.is_grouped else InOrder(unlimited)
    offered = [*wide.candidates(kind)] if kind.is_basic and not mma_sync else []
    for each in offered:
        is_chunkable = isinstance(each, wide.StreamK) and each.tile == CHUNKED_TILE_TOKENS
        if is_chunkable and not each.gemm.weights.has_outliers(each.gemm.operand):  # It lacks the registers.
            gemm = dataclasses.replace(each.gemm, chunked=True)
            yield InOrder(dataclasses.replace(each, name="wide in chunks", gemm=gemm))


def on_mma_sync(kind: GemmProblem) -> Iterator[Candidate[GemmProblem]]:
    return candidates(kind, mma_sync=True)


def count_chunks(problem: GemmProblem, device: Device) -> int:
    """As suits one tile of a few tokens."""
    tiles, k_tiles = ceil_div(problem.sizes.n, TILE_WEIGHTS), ceil_div(problem.sizes.k, TILE_K)
    return narrow.splits_of_k("narrow 32", tiles, k_tiles, 0, 0, device)[0].schedule


class InOrder(NamedTuple):
    """Where rows end inside a fetch, a grouped kernel's order also follows from its CTAs to an SM."""

    candidate: Any
    ctas_per_sm: int = 0
    takes_a_bound: bool = True

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def tile(self) -> int:
        return self.candidate.tile

    @property
    def kernels(self) -> list[KernelConfig]:
        return self.candidate.kernels

    def cost(self, problem: GemmProblem, device: Device) -> cost.Cost | None:
        gemm, whole = self.candidate.gemm, self.candidate.cost(problem, device)
        if not whole or gemm.is_grouped:
            is_ragged = problem.strides.b.line % gemm.fetch_bytes if whole else False
            return None if is_ragged and gemm.ctas_per_sm != self.ctas_per_sm else whole
        chunks = count_chunks(problem, device)
        if isinstance(self.candidate, wide.StreamK):
            own = next(each for each in whole.options if each.schedule[1] == stream_k.Sharing())
            return cost.total([own._replace(schedule=(*own.schedule, chunks))], whole.before, device)
        return cost.total([each for each in whole.options if each.schedule == chunks], whole.before, device)

    def plan(self, problem: GemmProblem, schedule: Any, device: Device) -> Plan:
        return self.candidate.plan(problem, schedule, device)
