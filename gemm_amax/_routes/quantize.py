"""Quantizing and dequantizing on any supported GPU, in one launch each."""

from api_base import launches
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import DequantizeProblem, QuantizeProblem
from gemm_amax._core.route import Route
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.formats import FORMATS, WIDE
from gemm_amax_kernels.config.quantize import DequantizeConfig, QuantizeConfig, QuantizeInput

# The kernels round both up to whole tiles, in 32 bits.
LARGEST_SIZE = 2**31 - 256


def _check_limits(rows: int, k: int) -> None:
    if max(rows, k) > LARGEST_SIZE:
        raise NotImplementedError(
            f"on a GPU, a quantized tensor's rows and K can each be up to {LARGEST_SIZE}, got {rows} × {k}"
        )


class Quantize(Route[QuantizeProblem]):
    problem_type = QuantizeProblem

    def __init__(self, native_fp4: bool) -> None:
        self._native_fp4 = native_fp4

    def kernels(self, problem: QuantizeProblem) -> list[KernelConfig]:
        return [
            QuantizeConfig(
                problem.format, problem.number, problem.transposed, self._native_fp4, problem.per_row
            )
        ]

    def all_kernels(self) -> list[KernelConfig]:
        return [
            QuantizeConfig(format, number, transposed, self._native_fp4, per_row)
            for format in FORMATS.values()
            for number in WIDE
            for transposed in (False, True)
            for per_row in ((False, True) if format.has_global_scale else (False,))
        ]

    def plan(self, problem: QuantizeProblem, device: Device) -> Plan:
        _check_limits(*problem.sizes[:2])
        rule = ScaleRule.of(problem.rounding, problem.format.element)
        source = QuantizeInput(*problem.sizes, problem.strides)
        return Launches(device, [(*self.kernels(problem), *launches.addresses(5), source, rule)])


class Dequantize(Route[DequantizeProblem]):
    problem_type = DequantizeProblem

    def kernels(self, problem: DequantizeProblem) -> list[KernelConfig]:
        return [DequantizeConfig(problem.format, problem.number)]

    def all_kernels(self) -> list[KernelConfig]:
        return [DequantizeConfig(format, number) for format in FORMATS.values() for number in WIDE]

    def plan(self, problem: DequantizeProblem, device: Device) -> Plan:
        _check_limits(*problem.sizes)
        arguments = (*launches.addresses(4), *problem.sizes, int(problem.per_row))
        return Launches(device, [(*self.kernels(problem), *arguments)])
