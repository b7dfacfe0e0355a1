"""Ragged groups on tcgen05, which takes block-scaled tokens and weights as they are stored."""
