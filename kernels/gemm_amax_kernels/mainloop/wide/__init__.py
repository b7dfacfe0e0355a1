"""Many rows of A on Hopper, with B read as it is stored and decoded in registers."""
