"""Hopper's dense products for many rows, with the ragged kernels' epilogue in place of their own."""
