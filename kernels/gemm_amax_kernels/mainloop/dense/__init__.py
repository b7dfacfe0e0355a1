"""Hopper's ordinary main loop, on operands that a pass has decoded or folded."""
