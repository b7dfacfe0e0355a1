"""Global, shared and tensor memory."""

import ctypes

import numpy as np

from tools.ptx_interpreter.faults import Fault, Kind, require
from tools.ptx_interpreter.ordering import Access, Cells, Ledger
from tools.ptx_interpreter.overlap import Overlap

# As on hardware, a shared address holds its CTA's rank above the offset, and the first KiB is the system's.
RANK_SHIFT = 24
SHARED_START = 1024

# Where the other state spaces appear among generic addresses. No host pointer is this large.
SHARED_WINDOW = 1 << 60
PARAMETER_WINDOW = 2 << 60

TENSOR_LANES = 128
TENSOR_COLUMNS = 512
QUARTERS = 4  # of 32 lanes each


def swizzle(offsets: np.ndarray, span: int) -> np.ndarray:
    """Permute the 16-byte chunks of every `span` bytes by address bits 7 and up. A span of 16 is none."""
    return offsets ^ ((offsets >> 3) & (span - 16))


class GlobalMemory:
    """The parts of this process's memory that a kernel may touch. Its addresses are the host's."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], np.ndarray] = {}
        self.overlap = Overlap()

    def allow(self, address: int, size: int) -> None:
        """The caller keeps the memory alive."""
        if size:
            buffer = (ctypes.c_uint8 * size).from_address(address)
            self._buffers[address, address + size] = np.ctypeslib.as_array(buffer)

    def view(self, start: int, stop: int) -> np.ndarray:
        for (first, last), buffer in self._buffers.items():
            if first <= start and stop <= last:
                return buffer[start - first : stop - first]
        raise Fault(Kind.OUT_OF_BOUNDS, f"no buffer in global memory holds {start:#x} to {stop:#x}")


class SharedMemory:
    """A cell is a byte."""

    def __init__(self, owner: str, size: int) -> None:
        self.data = np.zeros(SHARED_START + size, np.uint8)
        self.ledger = Ledger(f"the shared memory of {owner}", len(self.data))
        self.barrier_bits = 0
        self.generic_writes = 0  # their events

    def check(self, cells: Cells) -> None:
        if cells.start < SHARED_START or cells.stop > len(self.data):
            place = f"bytes {cells.start - SHARED_START} to {cells.stop - SHARED_START}"
            size = len(self.data) - SHARED_START
            raise Fault(Kind.OUT_OF_BOUNDS, f"{place} of {self.ledger.name}, which has {size}")
        require(not cells.bits & self.barrier_bits, "these bytes hold an mbarrier")

    def note(self, cells: Cells, access: Access, is_write: bool) -> None:
        self.check(cells)
        (self.ledger.write if is_write else self.ledger.read)(cells, access)
        if is_write and not access.asynchronous:
            self.generic_writes |= access.event


class TensorMemory:
    """A cell is one quarter of a column."""

    def __init__(self, owner: str) -> None:
        self.data = np.zeros((TENSOR_LANES, TENSOR_COLUMNS), np.uint32)
        self.ledger = Ledger(f"the tensor memory of {owner}", TENSOR_COLUMNS * QUARTERS)
        self.allocations: dict[int, tuple[int, Access]] = {}  # by first column
        self.freed: set[tuple[int, int]] = set()
        self.largest_request = TENSOR_COLUMNS  # later ones must not grow
        self.may_allocate = True

    def free_places(self, count: int) -> list[int]:
        taken = [(start, start + size) for start, (size, _) in self.allocations.items()]
        places = range(0, TENSOR_COLUMNS, count)
        return [p for p in places if all(p + count <= start or stop <= p for start, stop in taken)]

    def cells(self, column: int, count: int, quarter: int | None = None) -> Cells:
        held = self.allocations.items()
        if not any(start <= column and column + count <= start + size for start, (size, _) in held):
            place = f"columns {column} to {column + count} of {self.ledger.name}"
            raise Fault(Kind.OUT_OF_BOUNDS, f"{place} are not allocated")
        whole = Cells.span(column * QUARTERS, count * QUARTERS)
        return whole if quarter is None else whole._replace(bits=whole.bits // 0b1111 << quarter)
