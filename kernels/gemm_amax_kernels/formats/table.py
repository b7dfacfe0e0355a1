"""The module that reads and decodes each kind of weight."""

from types import ModuleType

from gemm_amax_kernels.config.narrow import NarrowConfig
from gemm_amax_kernels.config.weights import ScaledWeights
from gemm_amax_kernels.formats import groupwise_weights, scaled_weights


def decoder(config: NarrowConfig) -> ModuleType:
    """Both modules have `describe`, `boxes`, `thread_rows`, `find_offsets`, `read` and `decode`."""
    return scaled_weights if isinstance(config.weights, ScaledWeights) else groupwise_weights
