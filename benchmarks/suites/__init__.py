"""One module for each suite. To add one, define its `SUITE` and list it here."""

from benchmarks.suites import decode, fp8, gemm, host, llama, model, quantize, train

SUITES = {
    module.SUITE.name: module.SUITE for module in (gemm, decode, llama, fp8, host, quantize, model, train)
}
