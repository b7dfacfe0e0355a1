"""Quantizing and dequantizing on any supported GPU, in one launch each."""

from api_base import launches
from api_base.device import Device
from api_base.launches import Launches
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import DequantizeProblem, QuantizeProblem
from gemm_amax._core.route import Untimed
from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.quantize import BothWaysConfig, DequantizeConfig, QuantizeConfig, QuantizeInput

# The kernels round both up to whole tiles, in 32 bits.
LARGEST_SIZE = 2**31 - 256


def _check_limits(rows: int, k: int) -> None:
    if max(rows, k) > LARGEST_SIZE:
        raise NotImplementedError(
            f"on a GPU, a quantized tensor's rows and K can each be up to {LARGEST_SIZE}, got {rows} × {k}"
        )


def quantizers(kind: QuantizeProblem, native_fp4: bool) -> list[Untimed]:
    kernel = QuantizeConfig(kind.format, kind.number, kind.transposed, native_fp4, kind.per_row)
    kernel = BothWaysConfig(kind.format, kind.number) if kind.both_ways else kernel

    def plan(problem: QuantizeProblem, device: Device) -> Plan:
        _check_limits(*problem.sizes[:2])
        rule = ScaleRule.of(problem.rounding, problem.format.element)
        source = QuantizeInput(*problem.sizes, problem.strides, problem.rows_per_scale)
        return Launches(device, [(kernel, *launches.addresses(5), source, rule)])

    return [Untimed("quantize", plan, [kernel])]


def dequantizers(kind: DequantizeProblem) -> list[Untimed]:
    kernel = DequantizeConfig(kind.format, kind.number)

    def plan(problem: DequantizeProblem, device: Device) -> Plan:
        _check_limits(*problem.sizes)
        return Launches(device, [(kernel, *launches.addresses(4), *problem.sizes, int(problem.per_row))])

    return [Untimed("dequantize", plan, [kernel])]
