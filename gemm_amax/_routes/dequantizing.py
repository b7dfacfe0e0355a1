"""For a plain A, or operands of two widths, where no kernel takes them: decode, and call cuBLAS."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._core import layouts
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import Buffers, DequantizeProblem, Operand, Problem
from gemm_amax._core.route import LAST_RESORT, Route
from gemm_amax._routes.quantize import Dequantize
from gemm_amax._routes.reference import product
from gemm_amax_kernels.common.arguments import Sizes
from gemm_amax_kernels.common.formats import BF16, FORMATS


def _decoding(operand: Operand, sizes: Any = None) -> DequantizeProblem:
    kind = (operand.number, operand.blocking)
    format = next(each for each in FORMATS.values() if (each.element, each.blocking) == kind)
    return DequantizeProblem(sizes, None, format, BF16)


def _decoder(operand: Operand, rows: int, sizes: Sizes, device: Device) -> Callable[..., torch.Tensor]:
    """From an operand's elements and scales to (L, rows, K) values. The epilogue applies its global scale."""
    _, _, k, l = sizes
    if operand.blocking is None:
        return lambda values, _: values.view(l, rows, k)
    plan, blocks = Dequantize().plan(_decoding(operand, (l * rows, k)), device), k // operand.blocking.size

    def decode(elements: torch.Tensor, blocked: torch.Tensor) -> torch.Tensor:
        values = elements.new_empty((l, rows, k), dtype=torch.bfloat16)
        plan.run((elements, layouts.regroup(blocked, (l, rows), (1, l * rows), blocks), None, values))
        return values

    return decode


def _sums(tokens: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    high = tokens.bfloat16()
    sums = torch.bmm(high, weights, out_dtype=torch.float32)
    if tokens.dtype == torch.bfloat16:
        return sums
    low = (tokens.float() - high).nan_to_num(0.0).bfloat16()  # a float16 is the sum of two bfloat16
    return torch.where(sums.isinf(), sums, sums + torch.bmm(low, weights, out_dtype=torch.float32))


class Dequantizing(Route[Problem]):
    problem_type = Problem

    def serves(self, problem: Problem) -> bool:
        """Only `gemm` and the layers have such pairs, and their operands are contiguous."""
        return problem.a.blocking != problem.b.blocking and not problem.a.rounded_to

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        scaled = [each for each in (problem.a, problem.b) if each.blocking]
        return [config for each in scaled for config in Dequantize().kernels(_decoding(each))]

    def estimate(self, problem: Problem, device: Device) -> float:
        return LAST_RESORT

    def plan(self, problem: Problem, device: Device) -> Plan:
        sizes = problem.sizes
        decode_a = _decoder(problem.a, sizes.m, sizes, device)
        decode_b = _decoder(problem.b, sizes.n, sizes, device)

        def multiply(tensors: Sequence[Any], factor: float) -> None:
            given = Buffers(*tensors)
            sums = _sums(decode_a(given.a, given.sfa), decode_b(given.b, given.sfb).mT)
            product.finish(problem, sums, given, factor)

        return InPyTorch(multiply)
