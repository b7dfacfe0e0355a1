"""The problem of an activation on sorted rows, each under its routing weight."""

from typing import NamedTuple

from gemm_amax_kernels.config.arguments import Activation
from gemm_amax_kernels.config.formats import BF16, F32, WIDE, Number

TYPES = ((BF16, BF16), *((F32, results) for results in WIDE))  # of the values and the results


class ActivateProblem(NamedTuple):
    """It runs on (values, positions, weights, results), all contiguous.

    Backward, the results' gradient is in their place, and those of the values and the weights follow.
    """

    sizes: tuple[int, int]  # choices, and the bytes of a row of the values
    strides: None
    values: Number
    results: Number
    is_backward: bool
    weight: Number = F32
    activation: Activation = Activation()
