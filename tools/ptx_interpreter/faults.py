"""What the interpreter reports, and the rules that it can be told to waive."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    UNKNOWN = "not understood"
    ILLEGAL = "illegal"
    DEADLOCK = "deadlock"
    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned"
    UNWRITTEN = "read of unwritten memory"
    RACE = "race"
    PROXY_FENCE = "missing proxy fence"
    EARLY_USE = "register used before tcgen05.wait::ld"
    EARLY_EXIT = "shared memory used after its CTA may have exited"
    LEAK = "leaked tensor memory"


class Relaxed(enum.Flag):
    """Things that the ISA does not promise, but that kernels known to work on hardware count on."""

    NOTHING = 0
    # tcgen05.ld is complete without tcgen05.wait::ld.
    LOAD_WAIT = enum.auto()
    # Barriers order the tcgen05 work of two threads without tcgen05.fence.
    THREAD_SYNC_FENCES = enum.auto()
    # tcgen05.cp runs after its thread's earlier MMAs. The ISA pipelines only the opposite order.
    COPY_AFTER_MMA = enum.auto()
    # Bits 30 and 31 of a scale's tensor-memory address repeat the instruction descriptor's scale ID.
    SCALE_ID_IN_ADDRESS = enum.auto()
    # Several warps free the same tensor memory.
    REPEATED_DEALLOC = enum.auto()
    # A relaxed arrival on the cluster's barrier follows its warp's loads, as it does once they are used.
    LOADS_BEFORE_ARRIVAL = enum.auto()
    # A swizzled matrix starts at any line of the pattern, though its descriptor has no base offset.
    SWIZZLE_FROM_ANY_LINE = enum.auto()


class Line(NamedTuple):
    number: int
    text: str

    def __str__(self) -> str:
        return f"line {self.number} `{self.text[:160]}`"


class Fault(Exception):
    """Raised without a place by whoever finds it. The caller that knows the instruction adds one."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail
        self.line: Line | None = None
        self.who = ""

    def at(self, line: Line, who: object = "") -> "Fault":
        if self.line is None:
            self.line, self.who = line, str(who)
        return self

    def __str__(self) -> str:
        place = f"\n  at {self.line} {self.who}" if self.line else ""
        return f"{self.kind.value}: {self.detail}{place}"


def require(condition: object, detail: str, kind: Kind = Kind.ILLEGAL) -> None:
    if not condition:
        raise Fault(kind, detail)


def require_aligned(value: int, alignment: int, what: str) -> None:
    if value % alignment:
        raise Fault(Kind.MISALIGNED, f"{what} is {value:#x}, which is no multiple of {alignment}")
