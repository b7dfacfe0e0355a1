"""Proofs about the compiled Blackwell kernel, by the static verifier sentryward. No GPU is involved.

For one case, with fixed sizes and unknown data, it shows that in every order of execution the barriers
complete, no two accesses race, tensor memory is alive when used, and C equals `product` in real arithmetic.
"""
