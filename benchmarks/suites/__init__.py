"""One module for each suite. To add one, define its `SUITE` and list it here."""

from benchmarks.suites import decode, fp8, gemm, host, llama, quantize

SUITES = {module.SUITE.name: module.SUITE for module in (gemm, decode, llama, fp8, host, quantize)}
