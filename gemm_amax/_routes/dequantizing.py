"""For tensor cores that multiply block-scaled operands only by each other: decode B, and call cuBLAS."""

from collections.abc import Sequence
from typing import Any

import torch

from api_base.device import Device
from api_base.kernel import KernelConfig
from gemm_amax._core import layouts
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import Buffers, DequantizeProblem, Problem
from gemm_amax._core.route import LAST_RESORT, Route
from gemm_amax._routes.quantize import Dequantize
from gemm_amax._routes.reference import product
from gemm_amax_kernels.common.formats import BF16, FORMATS


def _decoding(problem: Problem, sizes: Any = None) -> DequantizeProblem:
    b = problem.b
    format = next(
        each for each in FORMATS.values() if (each.element, each.blocking) == (b.number, b.blocking)
    )
    return DequantizeProblem(sizes, None, format, BF16)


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
        """Only `gemm` has a plain A, and its operands are contiguous."""
        return problem.a.blocking is None and not problem.a.rounded_to

    def kernels(self, problem: Problem) -> list[KernelConfig]:
        return Dequantize().kernels(_decoding(problem))

    def estimate(self, problem: Problem, device: Device) -> float:
        return LAST_RESORT

    def plan(self, problem: Problem, device: Device) -> Plan:
        m, n, k, l = problem.sizes
        decode = Dequantize().plan(_decoding(problem, (l * n, k)), device)

        def multiply(tensors: Sequence[Any], factor: float) -> None:
            given = Buffers(*tensors)
            weights = given.b.new_empty((l, n, k), dtype=torch.bfloat16)
            sfb = layouts.regroup(given.sfb, (l, n), (1, l * n), k // problem.blocking.size)
            decode.run((given.b, sfb, None, weights))
            product.finish(problem, _sums(given.a.view(l, m, k), weights.mT), given, factor)

        return InPyTorch(multiply)
