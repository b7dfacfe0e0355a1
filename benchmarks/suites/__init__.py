"""One module for each suite. To add one, define its `SUITE` and list it here."""

from benchmarks.suites import gemm, host, quantize

SUITES = {suite.name: suite for suite in (gemm.SUITE, host.SUITE, quantize.SUITE)}
