"""A layer's weight: a frozen parameter that stands for its values, and holds only their block-scaled form.

tensor.py    the class, and what Python asks of a parameter
rules.py     the operators whose result is block-scaled too: copies, casts, slices and collectives
values.py    every other operator, which reads the dequantized values and may not write
parts.py     what those rules do to elements and scales
sharding.py  a weight inside a DTensor, and FSDP2's all-gather
"""

from gemm_amax.nn._weight.tensor import BlockScaledWeight

__all__ = ["BlockScaledWeight"]
