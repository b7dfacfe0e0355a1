"""What the compiler at work can emit. Each version of the DSL comes for CUDA 12.9, and for a CUDA 13.

A cache may mix kernels of both, so nothing that passes between two kernels may depend on these.
"""

import cutlass
from cutlass.cutlass_dsl import BaseDSL


def has_e8m0_blocks_of_16() -> bool:
    """In SM120's MMA."""
    return cutlass.target_version(min_version="13.1")


def has_fp4_converter() -> bool:
    """From e2m1 to bfloat16, on Blackwell."""
    return cutlass.target_version(min_version="13.2") and BaseDSL._get_dsl().get_arch_enum().major >= 10
