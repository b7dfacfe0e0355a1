"""Hopper: decode the operands exactly to bfloat16, then multiply on the 16-bit tensor cores."""
