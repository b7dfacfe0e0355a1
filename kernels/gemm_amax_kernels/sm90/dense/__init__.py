"""Large products: one launch rewrites the operands for the tensor cores, and a second multiplies them."""
