"""The suites, in the order in which they run."""

from benchmarks.suites import experts, host, layers, models, operator, training

SUITES = {module.SUITE.name: module.SUITE for module in (operator, layers, experts, models, host, training)}
