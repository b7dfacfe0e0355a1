"""Hopper has no block-scaled MMA, so scales are multiplied or folded into the elements first.

`streaming` does that to B in registers, for few rows of A, and `wide` for many. `dense` multiplies operands
that a pass has rewritten whole. `rows` is the pass that the others need.
"""
