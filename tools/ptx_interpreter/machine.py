"""The state that warps share: mbarriers, CTAs, and the cluster with its asynchronous work."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tools.ptx_interpreter.faults import Fault, Kind, Line, Relaxed, require
from tools.ptx_interpreter.memory import RANK_SHIFT, GlobalMemory, SharedMemory, TensorMemory
from tools.ptx_interpreter.ordering import Access, Events

COUNT_LIMIT = 1 << 20


class Mbarrier:
    def __init__(self, expected: int, initialised: int) -> None:
        require(0 < expected < COUNT_LIMIT, f"an mbarrier cannot count {expected} arrivals")
        self.expected = self.pending = expected
        self.initialised = initialised  # an event
        self.phase = self.bytes = 0
        self.gathered = 0  # what those who signalled knew
        self.released = 0  # the same, when the last phase ended
        self.sightings = 0  # the events of the waits that saw it end

    def __str__(self) -> str:
        return f"an mbarrier whose phase {self.phase} lacks {self.pending} arrivals and {self.bytes} bytes"

    def arrive(self, count: int, knows: int, released: int) -> None:
        if not 0 < count <= self.pending:
            raise Fault(Kind.ILLEGAL, f"{count} arrivals on {self}")
        if self.phase and not knows & self.sightings:
            raise Fault(Kind.RACE, f"an arrival on {self} does not follow a wait for the phase before")
        self.pending -= count
        self.count_bytes(0, released)

    def count_bytes(self, change: int, released: int) -> None:
        self.bytes += change
        require(abs(self.bytes) < COUNT_LIMIT, "an mbarrier's count of bytes overflows")
        self.gathered |= released
        if self.pending == 0 and self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.expected
            self.released, self.sightings = self.gathered, 0


@dataclass
class Meeting:
    """One use of a named barrier or of the cluster's, or one collective instruction of a CTA pair."""

    terms: object = None  # what all who come must agree on
    present: set[object] = field(default_factory=set)
    knows: int = 0
    outcome: int | None = None


class Cta:
    def __init__(self, rank: int, shared_bytes: int, started: int) -> None:
        self.rank, self.started = rank, started
        self.shared, self.tensor = SharedMemory(str(self), shared_bytes), TensorMemory(str(self))
        self.mbarriers: dict[int, Mbarrier] = {}
        self.named_barriers: dict[int, Meeting] = {}
        self.pair_meetings = 0  # how many it has joined
        self.running: set[object] = set()  # its warps
        self.signals: list[tuple[int, Line]] = []  # events that touch its mbarriers from afar, or late
        self.knew = 0  # what its warps knew when they exited

    def __str__(self) -> str:
        return f"CTA {self.rank}"

    def visit(self, knows: int) -> None:
        if not self.running:
            raise Fault(Kind.EARLY_EXIT, f"{self} has exited")
        require(knows & self.started, "nothing ensures that the other CTA has started", Kind.RACE)

    def mbarrier(self, offset: int, knows: int) -> Mbarrier:
        self.visit(knows)
        if offset not in self.mbarriers:
            raise Fault(Kind.UNWRITTEN, f"{self} has no initialised mbarrier at {offset:#x}")
        barrier = self.mbarriers[offset]
        require(knows & barrier.initialised, "nothing orders this after mbarrier.init", Kind.RACE)
        return barrier

    def check_exit(self) -> None:
        for size, allocation in self.tensor.allocations.values():
            raise Fault(Kind.LEAK, f"{self} exits without freeing {size} columns").at(allocation.line)
        for event, line in [*((r.event, r.line) for r in self.shared.ledger.records), *self.signals]:
            if not self.knew & event:
                raise Fault(Kind.EARLY_EXIT, f"{self} exits without waiting for this").at(line)


class Task(NamedTuple):
    """Asynchronous work. It runs at some time when the events `after` are complete."""

    access: Access
    after: int
    perform: Callable[[], None]


class Cluster:
    def __init__(
        self,
        size: int,
        shared_bytes: int,
        parameters: bytes,
        memory: GlobalMemory,
        relaxed: Relaxed,
        rng: random.Random,
    ) -> None:
        self.parameters, self.memory, self.relaxed, self.rng = parameters, memory, relaxed, rng
        self.events = Events()
        self.ctas = [Cta(rank, shared_bytes, self.events.new()) for rank in range(size)]
        self.tasks: list[Task] = []
        self.complete = 0  # the events of the tasks that have run
        self.initialisations = 0  # the events of mbarrier.init
        self.barrier_uses: dict[int, Meeting] = {}
        self.pair_meetings: dict[tuple[int, int], Meeting] = {}

    def locate(self, address: int) -> tuple[Cta, int]:
        """The CTA and the offset of a shared::cluster address."""
        rank, offset = divmod(address, 1 << RANK_SHIFT)
        if rank >= len(self.ctas):
            raise Fault(Kind.OUT_OF_BOUNDS, f"{address:#x} is in the shared memory of no CTA of the cluster")
        return self.ctas[rank], offset

    def select(self, mask: int) -> list[Cta]:
        if not 0 < mask < 1 << len(self.ctas):
            raise Fault(Kind.ILLEGAL, f"the CTA mask {mask:#b} in a cluster of {len(self.ctas)}")
        return [cta for cta in self.ctas if mask >> cta.rank & 1]

    def pair(self, cta: Cta) -> list[Cta]:
        require(len(self.ctas) % 2 == 0, "cta_group::2 needs a cluster of even size")
        return self.ctas[cta.rank & ~1 :][:2]

    def run_tasks(self, share: float) -> bool:
        """Complete about that share of the tasks that could, and at least one. False if none could."""
        ready = [task for task in self.tasks if task.after & self.complete == task.after]
        for task in self.rng.sample(ready, min(len(ready), 1 + int(share * len(ready)))):
            try:
                task.perform()
            except Fault as fault:
                raise fault.at(task.access.line, "on completion") from None
            self.complete |= task.access.event
        self.tasks = [task for task in self.tasks if not task.access.event & self.complete]
        return bool(ready)
