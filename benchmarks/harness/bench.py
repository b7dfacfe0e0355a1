"""One process's contenders in a case. Nothing is timed until it has been checked."""

import gc
import os
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from benchmarks.harness.cases import Case, Contender, WrongResultError, forget
from benchmarks.harness.timing import Batch, Clock, device_time
from benchmarks.shapes import Model

CHECKED_CALLS = 2  # The first compiles and fills caches. The second takes the path that is timed.
SPARE_BYTES = 2**33  # The allocator keeps no more than this from the other workers.


@dataclass
class Outcome:
    """Of one contender in one case."""

    contender: str
    rivals: list[str] = field(default_factory=list)
    fault: str | None = None
    """Why it was not timed."""
    is_fatal: bool = False
    """Its fault has left the process unable to use the GPU."""
    memory_bytes: int | None = None
    samples_us: list[float] = field(default_factory=list)


class Bench:
    def __init__(self, device: torch.device, sources: Collection[str]) -> None:
        self._device, self._sources = device, sources
        self._model: Model | None = None
        self._clock: Clock = device_time
        self._batches: dict[str, Batch] = {}

    @torch.no_grad()
    def prepare(self, case: Case, barred: Collection[str] = ()) -> list[Outcome]:
        """Makes and checks the contenders that come from this bench's sources, up to a fatal one."""
        self._batches, self._clock = {}, case.kind.clock
        if case.model != self._model:
            forget()
        gc.collect(0 if case.model == self._model else 2)
        self._model = case.model
        torch.manual_seed(case.size)
        outcomes = []
        for contender in case.kind.contenders(case.model, case.size, self._device):
            if contender.source in self._sources and contender.name not in barred:
                outcomes.append(self._admit(contender))
                if outcomes[-1].is_fatal:
                    break
                self._release_memory()
        return outcomes

    @torch.no_grad()
    def sample(self, name: str) -> float:
        """On one core, the same for all workers, since cores differ in speed."""
        if self._device.type != "cuda":
            return self._clock(self._batches[name], self._device)
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})
        try:
            return self._clock(self._batches[name], self._device)
        finally:
            os.sched_setaffinity(0, cores)

    def _admit(self, contender: Contender) -> Outcome:
        outcome = Outcome(contender.name, list(contender.rivals))
        try:
            trial = contender.make()
            for _ in range(CHECKED_CALLS):
                trial.check(trial.batch.run())
            outcome.memory_bytes = trial.memory() if trial.memory else None
            self._batches[contender.name] = trial.batch
        except Exception as error:  # One broken contender must not cost the figures of the others.
            if not isinstance(error, WrongResultError | ImportError):
                traceback.print_exc()
            outcome.fault, outcome.is_fatal = describe(error), not self._is_usable()
        return outcome

    def _is_usable(self) -> bool:
        """A kernel's fault spoils the context, and a failed capture spoils the random generator."""
        try:
            torch.rand(1, device=self._device).item()
        except RuntimeError:
            return False
        return True

    def _release_memory(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > SPARE_BYTES:
                torch.cuda.empty_cache()


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
