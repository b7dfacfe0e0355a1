"""Few rows of A ("tokens"): B ("weights") is read once, in its stored form, and decoded in registers."""
