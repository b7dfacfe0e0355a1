"""The kernel for many rows of A: persistent, with B read as it is stored and decoded in registers."""
