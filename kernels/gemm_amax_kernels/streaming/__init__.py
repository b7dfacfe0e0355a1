"""Few rows of A ("tokens"): B ("weights") is read in its stored form, and decoded in registers.

It runs on every architecture with `mma.sync`, and on Hopper also with wgmma.
"""
