"""`matmul_fp8` by the streaming kernel or the dense one, with decoders of its own."""

from abc import abstractmethod

from api_base import launches
from api_base.device import Device
from api_base.kernel import KernelConfig
from api_base.launches import WORKSPACE, Launches
from api_base.tensors import ALIGNMENT
from gemm_amax._core.plan import Plan
from gemm_amax._core.problem import GroupwiseProblem, Tiling
from gemm_amax._core.route import NEVER, Route
from gemm_amax._routes.slots import NO_TERMS, NULL
from gemm_amax._routes.sm90 import costs, dense
from gemm_amax_kernels.config.arguments import Layout, Sizes
from gemm_amax_kernels.config.formats import BF16, F16, OUTPUTS, Number, WeightByte
from gemm_amax_kernels.config.narrow import TILE_TOKENS, GroupwiseWeights, StreamConfig, Work
from gemm_amax_kernels.config.passes import DecodeConfig

C, A, WEIGHT, SCALES = launches.addresses(4)


def _fits(sizes: Sizes) -> bool:
    """The kernels count the weight's bytes in sixteens, with 32 bits."""
    return sizes.n % ALIGNMENT == 0 and sizes.k * sizes.n < 2**35


class _Groupwise(Route[GroupwiseProblem]):
    problem_type = GroupwiseProblem

    @abstractmethod
    def _kernels(self, number: Number, byte: WeightByte) -> list[KernelConfig]: ...

    def kernels(self, problem: GroupwiseProblem) -> list[KernelConfig]:
        return self._kernels(problem.number, problem.byte)

    def all_kernels(self) -> list[KernelConfig]:
        return [each for number in (BF16, F16) for byte in WeightByte for each in self._kernels(number, byte)]


class GroupwiseStreaming(_Groupwise):
    def _kernels(self, number: Number, byte: WeightByte) -> list[KernelConfig]:
        return [StreamConfig(GroupwiseWeights(byte), tile, number) for tile in TILE_TOKENS]

    def estimate(self, problem: GroupwiseProblem, device: Device) -> float:
        sizes = problem.sizes
        return costs.streaming(sizes, device, costs.GROUPWISE_DECODING).time if _fits(sizes) else NEVER

    def plan(self, problem: GroupwiseProblem, device: Device) -> Plan:
        _, tile, splits = costs.streaming(problem.sizes, device, costs.GROUPWISE_DECODING)
        config = StreamConfig(GroupwiseWeights(problem.byte), tile, problem.number)
        work = Work(splits, 1, problem.group, OUTPUTS.index(problem.number), *problem.strides)
        return Launches(device, [(config, A, WEIGHT, SCALES, C, NULL, NO_TERMS, problem.sizes, work)])


class GroupwiseDense(_Groupwise):
    def _kernels(self, number: Number, byte: WeightByte) -> list[KernelConfig]:
        return [
            DecodeConfig(GroupwiseWeights(byte), number, has_a=False),
            *dense.gemm_kernels(number, number),
        ]

    def estimate(self, problem: GroupwiseProblem, device: Device) -> float:
        sizes = problem.sizes
        return costs.dense(sizes, sizes.n, 8, 2, Tiling(), device.sm_count) if _fits(sizes) else NEVER

    def plan(self, problem: GroupwiseProblem, device: Device) -> Plan:
        sizes, number = problem.sizes, problem.number
        strides = problem.strides._replace(b=problem.strides.a)  # the decoded weight has rows like A's
        layout = Layout(problem.strides.b, k_major=0, is_e5m2=0)
        decode = (
            DecodeConfig(GroupwiseWeights(problem.byte), number, has_a=False),
            *(NULL, WEIGHT, NULL, SCALES, NULL, WORKSPACE, NULL, 0),
            *(sizes._replace(m=0), layout, layout, strides.a, strides.b, problem.group),
        )
        buffers = (A, WORKSPACE, NULL, C, NULL, NO_TERMS)
        gemm = dense.gemm_launch((number, number), buffers, sizes, strides, Tiling(), device)
        return Launches(device, [decode, gemm], sizes.n * strides.b.line)
