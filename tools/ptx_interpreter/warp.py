"""A warp: its registers, and the paths that its lanes take through the code."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tools.ptx_interpreter.faults import Fault, Kind, Line, require
from tools.ptx_interpreter.machine import Cluster, Cta
from tools.ptx_interpreter.ordering import Access
from tools.ptx_interpreter.parser import Address, Negated, Register

LANES = 32
ALL_LANES = (1 << LANES) - 1
UNSIGNED = {bits: np.dtype(f"u{bits // 8}" if bits > 1 else bool) for bits in (1, 8, 16, 32, 64)}
JUNK = 0xCDCDCDCDCDCDCDCD  # in registers that nothing has written; compilers do copy those around


class Wait(NamedTuple):
    is_over: Callable[[], object]
    reason: object


_FOR_OTHER_LANES = Wait(lambda: False, "the rest of its warp")


class Op(NamedTuple):
    """An instruction, bound to its meaning. A handler that may block is a generator of `Wait`s."""

    line: Line
    opcode: str
    guard: Any
    operands: list[Any]
    fields: dict[str, Any]  # the named groups of the opcode's pattern
    handler: Callable[["Warp", "Op"], Iterator[Wait] | None]
    members: Any  # the mask of the lanes that must run it together, as an operand


@dataclass(eq=False)
class Path:
    """Lanes that are at the same instruction."""

    position: int
    lanes: int
    wait: Wait | None = None
    rest: Iterator[Wait] | None = None  # of the handler that blocked


@dataclass
class Thread:
    """The asynchronous work that one lane has issued, as events."""

    open_group: tuple[int, int] = (0, 0)  # its bulk copies' reads, and their writes
    groups: list[tuple[int, int]] = field(default_factory=list)
    copies: int = 0
    mmas: dict[tuple[int, ...], int] = field(default_factory=dict)  # by accumulator and shape
    up_to_last_mma: int = 0
    commits: dict[int, int] = field(default_factory=dict)  # by the rank that they signal


@functools.lru_cache(4096)
def constant(value: int, bits: int) -> np.ndarray:
    return np.full(LANES, value & ((1 << bits) - 1), UNSIGNED[bits])


@functools.lru_cache(4096)
def lane_flags(lanes: int) -> np.ndarray:
    return (lanes >> np.arange(LANES)) & 1 == 1


def lane_mask(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Warp:
    """Registers are arrays of unsigned bits, replaced on a write and never changed in place."""

    def __init__(
        self, cluster: Cluster, cta: Cta, index: int, code: Sequence[Op], registers: list[Any], knows: int
    ) -> None:
        self.cluster, self.cta, self.index, self.code, self.registers = cluster, cta, index, code, registers
        self.paths = [Path(0, ALL_LANES)]
        self.path = self.paths[0]
        self.live = self.lanes = ALL_LANES  # `lanes` run the current instruction
        self.threads: defaultdict[int, Thread] = defaultdict(Thread)
        self.leader_order = cluster.rng.sample(range(LANES), LANES)  # elect.sync need not choose lane 0
        self.failed_wait: object = None
        self.cluster_arrivals = self.cluster_waits = 0

        self.knows = knows
        self.shared_loads = 0  # their events
        self.released = 0  # by a fence, for a relaxed arrival
        self.tensor_knows = 0  # `knows` at the last tcgen05.fence::after_thread_sync, and its own loads
        self.loads: list[tuple[int, Callable[[], None]]] = []  # tcgen05.ld, until tcgen05.wait::ld
        self.loaded = 0  # their events, which tcgen05.fence::before_thread_sync passes on
        self.wgmma_fenced, self.wgmma_open = False, 0  # the events of the wgmmas that are in no group yet
        self.wgmma_groups: list[int] = []
        cta.running.add(self)

    def __str__(self) -> str:
        return f"warp {self.index} of {self.cta}"

    def read(self, operand: Any, bits: int) -> np.ndarray:
        if type(operand) is Register:
            values = self.registers[operand.slot]
            if values is None:
                raise Fault(Kind.EARLY_USE, "a tcgen05.ld into this register is in flight")
            return values if operand.bits == bits else values.astype(UNSIGNED[bits])
        if type(operand) is int:
            return constant(operand, bits)
        require(type(operand) is Negated, "an operand of the wrong sort", Kind.UNKNOWN)
        return ~self.read(operand.predicate, 1)

    def write(self, operand: Register | None, values: np.ndarray) -> None:
        """A wider register takes signed values sign-extended."""
        if operand is not None:
            old = self.read(operand, operand.bits)
            values = values.astype(old.dtype, copy=False)
            whole = self.lanes == ALL_LANES
            self.registers[operand.slot] = values if whole else np.where(lane_flags(self.lanes), values, old)

    def address(self, operand: Address, bits: int) -> np.ndarray:
        require(type(operand) is Address, "an address was expected", Kind.UNKNOWN)
        return self.read(operand.base, bits) + constant(operand.offset, bits)

    def each_lane(self, *values: np.ndarray) -> list[tuple[int, ...]]:
        """For every active lane, its number and then its element of each array."""
        flags = lane_flags(self.lanes)
        return list(zip(flags.nonzero()[0].tolist(), *(v[flags].tolist() for v in values), strict=True))

    def uniform(self, values: np.ndarray) -> int:
        """An operand of an instruction that takes the whole warp and one value."""
        require(self.lanes == ALL_LANES, "every lane of the warp must take part")
        require((values == values[0]).all(), "every lane must give the same operand")
        return int(values[0])

    def access(self, op: Op, asynchronous: bool = False) -> Access:
        """A new event. The warp knows at once of one that is not asynchronous."""
        event = self.cluster.events.new(generic=not asynchronous)
        if not asynchronous:
            self.knows |= event
        return Access(event, self.knows, op.line, asynchronous)

    def release(self, relaxed: bool) -> int:
        """What an arrival on a barrier passes on."""
        return self.knows & ~self.cluster.events.generic | self.released if relaxed else self.knows

    def jump(self, position: int) -> None:
        self.path.lanes &= ~self.lanes
        self.paths.append(Path(position, self.lanes))

    def exit(self) -> None:
        self.path.lanes &= ~self.lanes
        self.live &= ~self.lanes
        for path in self.paths:
            if path.wait is _FOR_OTHER_LANES:
                path.wait = None
        if not self.live:
            require(not self.loads, "the warp exits with a tcgen05.ld in flight", Kind.EARLY_USE)
            self.cta.running.remove(self)
            self.cta.knew |= self.knows
            if not self.cta.running:
                self.cta.check_exit()

    def runnable(self) -> Path | None:
        """The path furthest behind goes first, so that lanes meet again after a branch."""
        return next((path for path in self.paths if path.wait is None or path.wait.is_over()), None)

    def run(self, steps: int, executed: Counter[str]) -> None:
        for _ in range(steps):
            if not (path := self.runnable()):
                return
            require(path.position < len(self.code), "the kernel runs past its last instruction")
            op = self.code[path.position]
            try:
                self._step(path, op, executed)
            except Fault as fault:
                raise fault.at(op.line, f"in {self}") from None
            if len(self.paths) > 1 or not path.lanes:
                self._merge_paths()

    def _step(self, path: Path, op: Op, executed: Counter[str]) -> None:
        self.path, self.lanes = path, path.lanes
        if op.guard is not None:
            self.lanes &= lane_mask(self.read(op.guard, 1))
        if self.lanes and path.rest is None:
            if op.members is not None:
                members = self.each_lane(self.read(op.members, 32))[0][1] & self.live
                if members & ~path.lanes:
                    path.wait = _FOR_OTHER_LANES
                    return
                require(members == self.lanes, "the lanes that run this are not the lanes that must")
            executed[op.opcode] += 1
            path.rest = op.handler(self, op)
        path.wait = next(path.rest, None) if path.rest else None
        if path.wait is None:
            path.rest = None
            path.position += 1

    def _merge_paths(self) -> None:
        merged: list[Path] = []
        for path in sorted(self.paths, key=lambda path: path.position):
            last = merged[-1] if merged else None
            if path.lanes and last and last.position == path.position and not (last.rest or path.rest):
                last.lanes, last.wait = last.lanes | path.lanes, None
            elif path.lanes:
                merged.append(path)
        self.paths = merged
