"""Few rows of A ("tokens"): B ("weights") is read in its stored form, and decoded in registers."""
