"""The device code of each format, by the class that describes its weights."""

from collections.abc import Callable

from gemm_amax_kernels.config.weights import (
    DeepSpeedWeights,
    Fp8BlockWeights,
    ScaledWeights,
    TransposedWeights,
    Weights,
)
from gemm_amax_kernels.formats.block_scaled import BlockScaled
from gemm_amax_kernels.formats.deepspeed import DeepSpeed
from gemm_amax_kernels.formats.fp8_block import Fp8Block
from gemm_amax_kernels.formats.interface import WeightFormat
from gemm_amax_kernels.formats.transposed import Transposed

_FORMATS: dict[type[Weights], Callable[..., WeightFormat]] = {
    ScaledWeights: BlockScaled,
    Fp8BlockWeights: Fp8Block,
    TransposedWeights: Transposed,
    DeepSpeedWeights: DeepSpeed,
}


def format_of(weights: Weights) -> WeightFormat:
    return _FORMATS[type(weights)](weights)
