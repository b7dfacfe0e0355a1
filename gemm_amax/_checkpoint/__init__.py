"""Quantized weights as files and state_dicts keep them, in our convention and in those of others."""
