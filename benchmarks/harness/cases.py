"""What a suite is made of."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from benchmarks.harness.timing import Batch, Clock, device_time
from benchmarks.shapes import MODELS, Model

Function = TypeVar("Function", bound=Callable[..., Any])

OURS, TORCH = "gemm_amax", "torch"
PEERS = ("humming", "triton_kernels", "torchao", "deepspeed", "cudnn", "deep_gemm")
"""These compile kernels for each shape, so they run only when asked for."""


class WrongResultError(Exception):
    """Raised by a check."""


@dataclass(frozen=True)
class Trial:
    batch: Batch
    check: Callable[[Any], None]
    """Takes what the batch returns, and raises WrongResultError if that is wrong."""
    memory: Callable[[], int] | None = None


@dataclass(frozen=True)
class Contender:
    name: str
    """Rivals whose names are the same up to a comma share a table in the report."""
    make: Callable[[], Trial]
    """Does all the costly work, so that a failure counts against this contender alone."""
    rivals: Sequence[str] = ()
    """The contenders that its speed is reported over, where they ran."""
    source: str = OURS


@dataclass(frozen=True)
class Kind:
    """A class of cases: each of its models at each of its sizes. Kinds of one name are reported as one."""

    name: str
    contenders: Callable[[Model, int, torch.device], Iterable[Contender]]
    """It is pickled for the workers, so it is a module's function or a partial of one."""
    models: Sequence[Model]
    sizes: Sequence[int]
    clock: Clock = device_time
    compiles: bool = False
    """Its cases wait for torch.compile, so they come last."""
    optional: bool = False


@dataclass(frozen=True)
class Case:
    kind: Kind
    model: Model
    size: int


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    seconds: float
    kinds: Sequence[Kind]

    def cases(self, models: Sequence[Model] = MODELS, optional: bool = False) -> list[Case]:
        """A model's cases come together, since they share its weights."""
        kinds = [kind for kind in self.kinds if optional or not kind.optional]
        cases = [Case(k, m, size) for m in models for k in kinds if m in k.models for size in k.sizes]
        return sorted(cases, key=lambda case: case.kind.compiles)


_caches: list[Any] = []


def kept(function: Function) -> Function:
    """Caches what a model's cases share, until `forget`."""
    _caches.append(functools.cache(function))
    return cast(Function, _caches[-1])


def forget() -> None:
    for cache in _caches:
        cache.cache_clear()
