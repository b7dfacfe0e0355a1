"""Named barriers, the cluster's barrier, mbarriers and fences."""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from tools.ptx_interpreter.faults import Kind, Relaxed, require, require_aligned
from tools.ptx_interpreter.instructions.loads import resolve
from tools.ptx_interpreter.instructions.table import instruction
from tools.ptx_interpreter.machine import Cta, Mbarrier, Meeting
from tools.ptx_interpreter.ordering import Cells, fenced
from tools.ptx_interpreter.parser import Address
from tools.ptx_interpreter.warp import LANES, Op, Wait, Warp

NAMED_BARRIERS = 16
MBARRIER_BYTES = 8

_LOCAL = "(.(<space>shared|shared::cta))?.b64"
_ANYWHERE = "(.(<space>shared|shared::cta|shared::cluster))?.b64"
_RELEASE = "((.release|(<relaxed>.relaxed)).(cta|cluster))?"
_ACQUIRE = "((.acquire|(<relaxed>.relaxed)).(cta|cluster))?"


@instruction("(bar|barrier)(.cta)?.(<mode>sync)(.aligned)?", 1, 2, together="warp")
@instruction("(bar|barrier)(.cta)?.(<mode>arrive)(.aligned)?", 2, together="warp")
def named_barrier(warp: Warp, op: Op) -> Iterator[Wait]:
    number, *threads = (warp.uniform(warp.read(operand, 32)) for operand in op.operands)
    require(number < NAMED_BARRIERS, f"there is no barrier {number}")
    require(all(count and count % LANES == 0 for count in threads), "a barrier counts whole warps")
    cta = warp.cta

    def is_full(meeting: Meeting) -> bool:
        return len(meeting.present) * LANES == meeting.terms or (
            meeting.terms is None and cta.running <= meeting.present
        )

    count = threads[0] if threads else None
    if number not in cta.named_barriers or is_full(cta.named_barriers[number]):
        cta.named_barriers[number] = Meeting(count)
    meeting = cta.named_barriers[number]
    require(meeting.terms == count, f"warps disagree on how many threads barrier {number} counts")
    require(warp not in meeting.present, f"the warp arrives twice on barrier {number}")
    meeting.present.add(warp)
    meeting.knows |= warp.knows
    if op.fields["mode"] == "sync":
        yield Wait(lambda: is_full(meeting), f"barrier {number}")
        warp.knows |= meeting.knows


@instruction("barrier.cluster.arrive(.release|(<relaxed>.relaxed))?(.aligned)?", 0, together="warp")
def arrive_in_cluster(warp: Warp, op: Op) -> None:
    require(warp.cluster_arrivals == warp.cluster_waits, "a second arrival before barrier.cluster.wait")
    warp.cluster_arrivals += 1
    meeting = warp.cluster.barrier_uses.setdefault(warp.cluster_arrivals, Meeting())
    meeting.present.add(warp)
    meeting.knows |= warp.release(bool(op.fields["relaxed"]))
    if Relaxed.LOADS_BEFORE_ARRIVAL in warp.cluster.relaxed:
        meeting.knows |= warp.shared_loads


@instruction("barrier.cluster.wait(.acquire)?(.aligned)?", 0, together="warp")
def wait_for_cluster(warp: Warp, op: Op) -> Iterator[Wait]:
    warp.cluster_waits += 1
    require(warp.cluster_arrivals == warp.cluster_waits, "barrier.cluster.wait without an arrival")
    meeting, ctas = warp.cluster.barrier_uses[warp.cluster_waits], warp.cluster.ctas
    yield Wait(lambda: all(cta.running <= meeting.present for cta in ctas), "the cluster's barrier")
    warp.knows |= meeting.knows


def shared_addresses(warp: Warp, operand: Address, space: str | None) -> np.ndarray:
    space, addresses = resolve(warp, operand, space)
    require(space == "shared", "the address must be in shared memory")
    return addresses


def _locate(warp: Warp, address: int, may_be_remote: bool = False) -> tuple[Cta, int]:
    require_aligned(address, MBARRIER_BYTES, "an mbarrier's address")
    cta, offset = warp.cluster.locate(address)
    require(may_be_remote or cta is warp.cta, "this cannot be done to the mbarrier of another CTA")
    return cta, offset


def _find(warp: Warp, op: Op, address: int, may_be_remote: bool = False) -> Mbarrier:
    cta, offset = _locate(warp, address, may_be_remote)
    barrier = cta.mbarrier(offset, warp.knows)
    if cta is not warp.cta:
        event = warp.cluster.events.new()
        warp.knows |= event
        cta.signals.append((event, op.line))
    return barrier


@instruction(f"mbarrier.init{_LOCAL}", 2)
def initialise(warp: Warp, op: Op) -> None:
    addresses = shared_addresses(warp, op.operands[0], op.fields["space"])
    for _, address, count in warp.each_lane(addresses, warp.read(op.operands[1], 32)):
        cta, offset = _locate(warp, address)
        cells, access = Cells.span(offset, MBARRIER_BYTES), warp.access(op)
        cta.shared.note(cells, access, is_write=True)
        cta.shared.barrier_bits |= cells.bits
        cta.mbarriers[offset] = Mbarrier(count, access.event)
        warp.cluster.initialisations |= access.event


@instruction(f"mbarrier.arrive{_RELEASE}{_ANYWHERE}", 2, 3)
@instruction(f"mbarrier.arrive(<expect>.expect_tx){_RELEASE}{_ANYWHERE}", 3)
def arrive(warp: Warp, op: Op) -> None:
    """The state that this returns is left as junk: only waits by parity are known."""
    state, place, *amount = op.operands
    addresses = shared_addresses(warp, place, op.fields["space"])
    for _, address, count in warp.each_lane(addresses, warp.read(amount[0] if amount else 1, 32)):
        barrier = _find(warp, op, address, may_be_remote=state is None)
        if op.fields.get("expect"):
            barrier.count_bytes(count, 0)
            count = 1
        barrier.arrive(count, warp.knows, warp.release(bool(op.fields["relaxed"])))


@instruction(f"mbarrier.expect_tx(.relaxed.(cta|cluster))?{_ANYWHERE}", 2)
def expect_bytes(warp: Warp, op: Op) -> None:
    addresses = shared_addresses(warp, op.operands[0], op.fields["space"])
    for _, address, count in warp.each_lane(addresses, warp.read(op.operands[1], 32)):
        _find(warp, op, address, may_be_remote=True).count_bytes(count, 0)


@instruction(f"mbarrier.try_wait.parity{_ACQUIRE}{_LOCAL}", 3, 4)
@instruction(f"mbarrier.test_wait.parity{_ACQUIRE}{_LOCAL}", 3)
def test_phase(warp: Warp, op: Op) -> Iterator[Wait]:
    """A first failure is returned. A second in a row is a spin, so the warp sleeps until the phase ends."""
    addresses = shared_addresses(warp, op.operands[1], op.fields["space"])
    asked = {lane[1:] for lane in warp.each_lane(addresses, warp.read(op.operands[2], 32))}
    require(len(asked) == 1, "lanes that wait for different things at once", Kind.UNKNOWN)
    address, parity = asked.pop()
    require(parity in (0, 1), f"a parity of {parity}")
    barrier = _find(warp, op, address)

    def is_over() -> bool:
        return barrier.phase % 2 != parity

    attempt = (op.line, address, barrier.phase)
    if not is_over() and warp.failed_wait == attempt:
        phase = barrier.phase
        yield Wait(lambda: barrier.phase != phase, barrier)
    warp.failed_wait = None if is_over() else attempt
    if is_over():
        sighting = warp.cluster.events.new()
        barrier.sightings |= sighting
        hidden = warp.cluster.events.generic if op.fields["relaxed"] else 0
        warp.knows |= barrier.released & ~hidden | sighting
    warp.write(op.operands[0], np.full(LANES, is_over()))


@instruction("fence.mbarrier_init.release.cluster", 0)
def release_initialisations(warp: Warp, op: Op) -> None:
    warp.released |= warp.knows & warp.cluster.initialisations


@instruction("fence.release.sync_restrict::shared::cta.cluster", 0)
def release_shared_memory(warp: Warp, op: Op) -> None:
    """Only of this CTA's, so a write that the warp knows of in another's is not passed on."""
    others = [cta.shared.generic_writes for cta in warp.cluster.ctas if cta is not warp.cta]
    warp.released |= warp.knows & ~functools.reduce(operator.or_, others, 0)


@instruction("fence.proxy.async(.(<space>global|shared::cta|shared::cluster))?", 0)
def fence_async_proxy(warp: Warp, op: Op) -> None:
    for cta in {"global": [], "shared::cta": [warp.cta]}.get(op.fields["space"], warp.cluster.ctas):
        warp.knows |= fenced(warp.knows & cta.shared.generic_writes)
