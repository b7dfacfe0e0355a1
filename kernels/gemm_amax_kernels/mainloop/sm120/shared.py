"""What the producer and the consumers share: the stages, and their pipeline."""

from typing import NamedTuple

from cutlass import Int32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.config.sm120 import Sm120Config


class Stage(NamedTuple):
    """Addresses in shared memory."""

    a: Int32
    b: Int32
    a_scales: Int32
    b_scales: Int32


def pipeline(config: Sm120Config) -> Pipeline:
    return Pipeline(memory.shared_base() + config.barrier_offset, config.stages)


def stage(config: Sm120Config, state: Int32) -> Stage:
    index = pipeline(config).stage(state)
    a = memory.shared_base() + index * config.stage_bytes
    scales = memory.shared_base() + config.scale_offset + index * config.scale_bytes
    return Stage(a, a + config.a_bytes, scales, scales + config.a_strips * config.strip_bytes)
