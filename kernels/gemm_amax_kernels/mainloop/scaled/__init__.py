"""Hopper's main loop for two operands in "fp8_block", which are multiplied as they are stored."""
