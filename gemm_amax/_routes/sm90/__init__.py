"""Hopper's routes. Its tensor cores know nothing of block scales, so each decodes or folds them first."""
