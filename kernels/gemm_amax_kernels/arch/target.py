"""What the compiler at work can emit. Each version of the DSL comes for CUDA 12.9, and for a CUDA 13."""

import cutlass


def _cuda() -> tuple[int, int]:
    return cutlass.CUDA_VERSION.major, cutlass.CUDA_VERSION.minor


def has_e8m0_blocks_of_16() -> bool:
    """In SM120's MMA, since PTX 9.1."""
    return _cuda() >= (13, 1)
