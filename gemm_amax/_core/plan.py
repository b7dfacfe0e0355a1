"""A plan is a problem that is ready to run. All of them are kept in one cache."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

CAPACITY = 8192
# A layer's first call plans for all counts of rows up to this, since each prompt brings a new one.
PLANNED_AHEAD = 4096
Prepared = TypeVar("Prepared")


class Plan(Protocol):
    """It owns its workspace. `api_base.launches.Launches` is the native kind."""

    def run(self, tensors: Sequence[Any], number: float = 1.0, buffers: Sequence[Any] | None = None) -> None:
        """Only the addresses of the tensors count: their layouts are in the problem.

        `buffers` are those addresses if the caller has them, or the tensors again, to go through DLPack.
        """


class InPyTorch(NamedTuple):
    """A plan that calls `function(tensors, number)`."""

    function: Callable[[Sequence[Any], float], None]

    def run(self, tensors: Sequence[Any], number: float = 1.0, buffers: Sequence[Any] | None = None) -> None:
        with torch.no_grad():
            self.function(tensors, number)


def bounds_ahead(bound_of: Callable[[int], int]) -> Iterator[int]:
    """`bound_of` gives the most rows that one plan serves, with some count among them."""
    bound = 0
    while bound < PLANNED_AHEAD:
        yield (bound := bound_of(bound + 1))


def _call(prepare: Callable[..., Prepared], *key: Hashable) -> Prepared:
    return prepare(*key)


# `remember(prepare, *key)` is `prepare(*key)`, worked out once. A key starts with the gate's signature.
remember: Any = functools.lru_cache(CAPACITY)(_call)
