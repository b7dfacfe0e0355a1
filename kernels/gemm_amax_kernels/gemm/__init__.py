"""The four GEMM kernels: their warps' roles, registers and launches. Start reading here."""
