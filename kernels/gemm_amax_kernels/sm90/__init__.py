"""Hopper has no block-scaled MMA, so scales are multiplied or folded into the elements first.

`wide` does that to B in registers, for many rows of A. `dense` multiplies operands that a pass has rewritten
whole. `rows` is the pass that the others need. Few rows go to `streaming`, which is not Hopper's alone.
"""
