"""Few rows of A ("tokens"): B ("weights") is read in its stored form, and decoded in registers.

`gemm` has one matrix of B, or a batch, and `ragged` an expert for each group of rows. Both run on every
architecture with `mma.sync`, and on Hopper also with wgmma.
"""
