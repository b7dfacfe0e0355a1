"""The file that sentryward loads. It cannot trace a function that is defined here, only one imported."""

from tools.proof.product import product as reference

__all__ = ["reference"]
