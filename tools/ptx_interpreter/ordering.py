"""Happens-before, as sets of events.

Every access to shared or tensor memory is an event: one bit of a Python integer. A warp `knows` the events
that are certain to be over. It learns of its own ordinary accesses at once, and of all else through barriers
and waits. Two accesses to one cell, one of them a write, race unless the second is issued knowing the first.
So a race is found on every schedule, not only on one that happens to spoil the result.

The bit above an event says that a proxy fence has followed it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tools.ptx_interpreter.faults import Fault, Kind, Line

EARLIER_GRIDS = 1  # the event that the launches before this one are complete


class Events:
    def __init__(self) -> None:
        self._last = EARLIER_GRIDS
        self.generic = 0  # those that only a release passes on

    def new(self, generic: bool = False) -> int:
        self._last <<= 2
        if generic:
            self.generic |= self._last | fenced(self._last)
        return self._last


def fenced(events: int) -> int:
    return events << 1


class Cells(NamedTuple):
    """A set of cells as the bits of an integer, and the range that holds them."""

    bits: int
    start: int
    stop: int

    @staticmethod
    def span(start: int, count: int) -> "Cells":
        return Cells(((1 << count) - 1) << start, start, start + count)

    @staticmethod
    def of(indices: np.ndarray) -> "Cells":
        start, stop = int(indices.min()), int(indices.max()) + 1
        marks = np.zeros(stop - start, bool)
        marks[indices - start] = True
        bits = int.from_bytes(np.packbits(marks, bitorder="little").tobytes(), "little")
        return Cells(bits << start, start, stop)


class Access(NamedTuple):
    event: int
    knows: int
    line: Line
    asynchronous: bool  # through the async proxy


@dataclass(slots=True)
class _Record:
    bits: int
    start: int
    stop: int
    is_write: bool
    event: int
    line: Line
    asynchronous: bool


class Ledger:
    """For each cell of a memory, the last write and the reads since."""

    def __init__(self, name: str, cells: int) -> None:
        self.name = name
        self.records: list[_Record] = []
        self.unwritten = (1 << cells) - 1

    def read(self, cells: Cells, access: Access) -> None:
        self.conflicts(cells, access, is_write=False)
        if cells.bits & self.unwritten:
            raise Fault(Kind.UNWRITTEN, f"nothing has been written to this part of {self.name}")
        self.records.append(_Record(*cells, False, access.event, access.line, access.asynchronous))

    def write(self, cells: Cells, access: Access) -> None:
        for record in self.conflicts(cells, access, is_write=True):
            record.bits ^= record.bits & cells.bits
        self.records = [record for record in self.records if record.bits]
        self.records.append(_Record(*cells, True, access.event, access.line, access.asynchronous))
        if fresh := self.unwritten & cells.bits:
            self.unwritten ^= fresh

    def conflicts(self, cells: Cells, access: Access, is_write: bool) -> list[_Record]:
        """The earlier accesses that this one has to follow, after checking that it does."""
        bits, start, stop = cells
        found = [
            r
            for r in self.records
            if r.start < stop and start < r.stop and (is_write or r.is_write) and r.bits & bits
        ]
        for record in reversed(found):  # the latest makes the clearest report
            if not access.knows & record.event:
                verb = "write to" if record.is_write else "read of"
                raise Fault(Kind.RACE, f"nothing orders this after the {verb} {self.name} at {record.line}")
            crosses_proxies = access.asynchronous and record.is_write and not record.asynchronous
            if crosses_proxies and not access.knows & fenced(record.event):
                raise Fault(Kind.PROXY_FENCE, f"the async proxy need not see the write at {record.line}")
        return found
