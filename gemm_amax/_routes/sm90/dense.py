"""The exact route for any layout and output: decode into a bfloat16 workspace, then multiply."""

from typing import Any

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launch, Launches
from api_base.occupancy import resident_clusters
from api_base.tensors import padded_line
from gemm_amax._core import heuristics
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Operand, Problem, ProductStrides, Tiling
from gemm_amax._core.route import Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT, NULL
from gemm_amax._routes.sm90 import costs
from gemm_amax_kernels.config.arguments import Bytes, Schedule, Sizes, Strides
from gemm_amax_kernels.config.dense import BF16_BYTES, GemmConfig
from gemm_amax_kernels.config.formats import BF16, BLOCKINGS, OUTPUTS, Number
from gemm_amax_kernels.config.passes import DecodeConfig


def gemm_kernels(output: Number, operand: Number = BF16) -> list[KernelConfig]:
    return [GemmConfig(output, tile_n, operand) for _, tile_n in heuristics.SM90_TILES]


def schedule(sizes: Sizes, tiling: Tiling, device: Device) -> tuple[heuristics.Shape, Schedule]:
    tile, cluster = heuristics.choose_sm90(sizes, tiling, device.sm_count)
    return tile, heuristics.schedule(sizes, tile, cluster, resident_clusters(device, cluster))


def gemm_launch(
    numbers: tuple[Number, Number],
    buffers: tuple[Any, ...],
    sizes: Sizes,
    strides: ProductStrides,
    tiling: Tiling,
    device: Device,
    m: int | None = None,
) -> Launch:
    """`numbers` are the types of the operands and of C. The kernel gets `m` in place of a bound."""
    (_, tile_n), patches = schedule(sizes, tiling, device)
    given = Sizes(m or sizes.m, *sizes[1:])
    return GemmConfig(numbers[1], tile_n, numbers[0]), *buffers, given, *strides, patches


def _decoded_m(problem: Problem) -> int:
    """A plain A is multiplied where it lies."""
    return problem.sizes.m if problem.a.blocking else 0


class Dense(Route[Problem]):
    problem_type = Problem

    def serves(self, problem: Problem) -> bool:
        return not problem.frugal and (problem.a.blocking == problem.b.blocking or problem.a == Operand(BF16))

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [DecodeConfig(problem.blocking), *gemm_kernels(problem.epilogue.output)]

    def all_kernels(self) -> list[KernelConfig]:
        return [*map(DecodeConfig, BLOCKINGS), *(each for output in OUTPUTS for each in gemm_kernels(output))]

    def estimate(self, problem: Problem, device: Device) -> float:
        rows = problem.sizes.n + _decoded_m(problem)
        return costs.dense(problem.sizes, rows, problem.blocking.bits, BF16_BYTES, Tiling(), device.sm_count)

    def plan(self, problem: Problem, device: Device) -> Plan:
        m, n, k, l = sizes = problem.sizes
        decoded_m, epilogue = _decoded_m(problem), problem.epilogue
        line = Bytes(padded_line(k * BF16_BYTES))
        a, a_strides = (WORKSPACE, Strides(line, Bytes(m * line))) if decoded_m else (AT.a, problem.strides.a)
        b, b_strides = WORKSPACE + l * decoded_m * line, Strides(line, Bytes(n * line))
        decode = (
            DecodeConfig(problem.blocking),
            *(AT.a, AT.b, AT.sfa, AT.sfb, WORKSPACE, b, *slots.amax_to_prepare(epilogue)),
            *(Sizes(decoded_m, n, k, l), *problem.layouts, a_strides, b_strides, 0),
        )
        buffers = (a, b, NULL, AT.c, slots.amax(epilogue), slots.terms(epilogue))
        strides = ProductStrides(a_strides, b_strides, problem.strides.c)
        gemm = gemm_launch((BF16, epilogue.output), buffers, sizes, strides, problem.tiling, device)
        return Launches(device, [decode, gemm], l * (decoded_m + n) * line)
