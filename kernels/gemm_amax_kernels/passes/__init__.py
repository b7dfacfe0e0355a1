"""The kernels that run before or after a GEMM, or alone: quantizing, preparing A, finishing C."""
