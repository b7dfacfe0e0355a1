"""Conversions between plain and block-scaled tensors. The same code serves every architecture."""
