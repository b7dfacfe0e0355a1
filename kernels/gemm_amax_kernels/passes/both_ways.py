"""A matrix quantized along its rows and along its columns, as a backward pass needs its gradient.

A CTA runs the quantizer twice on its tile, and finds it in L1 the second time. So memory is read once.
"""

import dataclasses

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64

from gemm_amax_kernels.config.arguments import ScaleRule
from gemm_amax_kernels.config.quantize import BothWaysConfig, QuantizeInput
from gemm_amax_kernels.passes import quantize
from gemm_amax_kernels.passes.quantize import QuantizeOutput


@cute.jit
def launch(
    config: Constexpr[BothWaysConfig],
    values: cute.Pointer,
    elements: cute.Pointer,
    scales: cute.Pointer,
    transposed_elements: cute.Pointer,
    transposed_scales: cute.Pointer,
    source: QuantizeInput,
    rule: ScaleRule,
    stream: CUstream,
) -> None:
    rows = QuantizeOutput(elements.toint(), scales.toint(), Int64(0))
    columns = QuantizeOutput(transposed_elements.toint(), transposed_scales.toint(), Int64(0))
    kernel(config, values.toint(), rows, columns, source, rule).launch(
        **quantize.launch_shape(config, source), stream=stream
    )


@cute.kernel
def kernel(
    config: Constexpr[BothWaysConfig],
    values: Int64,
    rows: QuantizeOutput,
    columns: QuantizeOutput,
    source: QuantizeInput,
    rule: ScaleRule,
) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    down, across = quantize.own_tile(source)
    quantize.quantize_tile(config, values, Int64(0), rows, source, rule, down, across)
    transposed = cutlass.const_expr(dataclasses.replace(config, transposed=True))
    flipped = QuantizeInput(source.k, source.rows, source.k, source.strides, Int32(1))
    quantize.quantize_tile(transposed, values, Int64(0), columns, flipped, rule, across, down)
