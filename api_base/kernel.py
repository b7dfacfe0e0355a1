"""What the cache needs to know of a kernel, and what it hands back."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol


class KernelConfig(Hashable, Protocol):
    """A frozen dataclass that holds a kernel's compile-time options."""

    @property
    def module(self) -> str:
        """The import path of the device code."""

    @property
    def name(self) -> str:
        """A C identifier that tells this config from the others."""


class Kernel(NamedTuple):
    """The functions of entries.c. Only `launch` differs from one library to the next."""

    launch: Callable[..., None]
    clear: Callable[..., None]
    run: Callable[..., None]
