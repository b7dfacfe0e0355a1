"""Hopper has no block-scaled MMA, so scales are multiplied into the elements first.

`dense` does that once for both operands, through a workspace. `streaming` does it in registers, for
products that are bound by reading B.
"""
