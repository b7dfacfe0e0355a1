"""vLLM with and without `--quantization gemm_amax`, on the same weights: `python -m benchmarks.serving`."""
