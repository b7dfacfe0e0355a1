"""Few rows: the weights take the MMA's 128 rows, and a cluster splits K."""

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.occupancy import resident_clusters
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Problem, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes.sm100 import operands
from gemm_amax_kernels.config.formats import BLOCKINGS, MXFP8, OUTPUTS, ceil_div
from gemm_amax_kernels.config.narrow import Work
from gemm_amax_kernels.config.swapped import TILE_TOKENS, SwappedConfig
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS

_SPLITS = (1, 2, 3, 4)
# Guesses, in the time of a step: a CTA's start and end, and what each split adds to those.
_ENDS, _SPLIT = 4, 1


def _configs(problem: Problem) -> list[SwappedConfig]:
    padded = "a" * operands.is_mixed(problem)
    return [SwappedConfig(operands.blocking(problem), tile, padded) for tile in TILE_TOKENS]


def choose_splits(tiles: int, steps: int, device: Device) -> int:
    def time(splits: int) -> int:
        waves = ceil_div(tiles, resident_clusters(device, (splits, 1)))
        return waves * (_ENDS + _SPLIT * splits + ceil_div(steps, splits))

    return min((splits for splits in _SPLITS[:steps] if resident_clusters(device, (splits, 1))), key=time)


def _choose(problem: Problem, device: Device) -> tuple[SwappedConfig, int]:
    m, n, k, l = problem.sizes
    config = next(config for config in _configs(problem) if config.tile_tokens >= m)
    return config, choose_splits(ceil_div(n, CTA_ROWS) * l, ceil_div(k, config.tile_k), device)


class Swapped(Route[Problem]):
    problem_type = Problem
    is_native = True

    def serves(self, problem: Problem) -> bool:
        """Asking for a tile or a cluster shape is asking for the dense kernel."""
        is_plain_call = problem.a.k_major and problem.b.k_major and problem.tiling == Tiling()
        return is_plain_call and operands.are_native(problem)

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [*operands.passes(problem), *_configs(problem)]

    def all_kernels(self) -> list[KernelConfig]:
        kinds = [*((blocking, "") for blocking in BLOCKINGS), (MXFP8, "a")]
        return [SwappedConfig(blocking, tile, padded) for blocking, padded in kinds for tile in TILE_TOKENS]

    def estimate(self, problem: Problem, device: Device) -> float:
        """The widest tile is no narrower than the dense kernel's, so it is only worth a split of K."""
        if problem.sizes.m > TILE_TOKENS[-1] or not operands.fit_tma(problem):
            return NEVER
        config, splits = _choose(problem, device)
        return NEVER if (config.tile_tokens, splits) == (CTA_ROWS, 1) else 0.0

    def plan(self, problem: Problem, device: Device) -> Plan:
        config, splits = _choose(problem, device)
        work = Work(splits, 1, 0, OUTPUTS.index(problem.epilogue.output), *problem.strides)
        return operands.plan(problem, device, config, work)
