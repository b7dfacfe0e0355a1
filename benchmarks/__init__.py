"""Checks and times gemm-amax beside its peers. Run `python -m benchmarks --help`."""
