"""The route of `precision="fast"`: fold MX scales into an e4m3 workspace, then use the FP8 tensor cores."""

from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import Extent, Operand, Problem, ProductStrides, Tiling
from gemm_amax._core.route import Route
from gemm_amax._routes import slots
from gemm_amax._routes.slots import AT
from gemm_amax._routes.sm90 import costs, dense
from gemm_amax_kernels.common.arguments import Bytes, Strides
from gemm_amax_kernels.common.formats import E2M1, E4M3, MXFP4, MXFP8, OUTPUTS
from gemm_amax_kernels.sm90.dense.config import FoldConfig, GemmConfig

# Whole operands, so K-major ones. Folding e5m2 into e4m3 would lose the range it was chosen for.
_FOLDABLE = (Operand(E4M3, MXFP8), Operand(E2M1, MXFP4))
_TILE = (128, 256)
_ROW_SCALE_BYTES = 4


class Fast(Route[Problem]):
    problem_type = Problem

    def serves(self, problem: Problem) -> bool:
        return (
            problem.fast
            and problem.epilogue.a_global != Extent.EACH_ROW
            and problem.a == problem.b
            and problem.b in _FOLDABLE
        )

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return [FoldConfig(problem.blocking), GemmConfig(problem.epilogue.output, _TILE[1], E4M3)]

    def all_kernels(self) -> list[KernelConfig]:
        gemms = [GemmConfig(output, _TILE[1], E4M3) for output in OUTPUTS if output != E2M1]
        return [FoldConfig(MXFP8), FoldConfig(MXFP4), *gemms]

    def estimate(self, problem: Problem, device: Device) -> float:
        sizes = problem.sizes
        return costs.dense(sizes, sizes.m + sizes.n, problem.blocking.bits, 1, Tiling(_TILE), device.sm_count)

    def plan(self, problem: Problem, device: Device) -> Plan:
        m, n, k, l = sizes = problem.sizes
        epilogue = problem.epilogue
        # A, B, the scales of A's rows, the scales of B's rows.
        offsets = (0, l * m * k, l * (m + n) * k, l * (m + n) * k + l * m * _ROW_SCALE_BYTES)
        folded = [WORKSPACE + offset for offset in offsets]
        fold = (
            FoldConfig(problem.blocking),
            *(AT.a, AT.b, AT.sfa, AT.sfb, *folded, *slots.amax_to_prepare(epilogue)),
            *(sizes, *problem.layouts),
        )
        buffers = (*folded, AT.c, slots.amax(epilogue), slots.terms(epilogue))
        a_strides, b_strides = Strides(Bytes(k), Bytes(m * k)), Strides(Bytes(k), Bytes(n * k))
        strides = ProductStrides(a_strides, b_strides, problem.strides.c)
        gemm = dense.gemm_launch((E4M3, epilogue.output), buffers, sizes, strides, Tiling(_TILE), device)
        return Launches(device, [fold, gemm], l * (m + n) * (k + _ROW_SCALE_BYTES))
