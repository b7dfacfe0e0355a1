"""`python -m gemm_amax check`: every route of this device, against float64 and beside cuBLAS."""
