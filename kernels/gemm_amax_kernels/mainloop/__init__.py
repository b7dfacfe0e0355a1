"""How each GEMM kernel loads a stage of K and multiplies it."""
