"""Blackwell (SM100, SM103): block-scaled tensor cores, with accumulators and scales in tensor memory."""
