"""The addresses in shared memory at which the warps meet."""

from typing import NamedTuple

from cutlass import Int32

from gemm_amax_kernels.arch import memory
from gemm_amax_kernels.arch.barriers import Pipeline
from gemm_amax_kernels.config.tcgen05 import Tcgen05Config


class Stage(NamedTuple):
    a: Int32
    b: Int32
    a_scales: Int32
    b_scales: Int32


def operand_pipeline(config: Tcgen05Config) -> Pipeline:
    return Pipeline(memory.shared_base() + config.control_offset, config.stages)


def accumulator_pipeline(config: Tcgen05Config) -> Pipeline:
    return Pipeline(operand_pipeline(config).end(), config.tensor_memory.handover_stages)


def tensor_memory_slot(config: Tcgen05Config) -> Int32:
    """Where the allocation leaves the address of tensor memory."""
    return accumulator_pipeline(config).end()


def stage(config: Tcgen05Config, state: Int32) -> Stage:
    index = operand_pipeline(config).stage(state)
    a = memory.shared_base() + index * config.element_bytes
    a_scales = memory.shared_base() + config.scale_offset + index * config.scale_bytes
    return Stage(a, a + config.a_tile.bytes, a_scales, a_scales + config.strip_bytes)
