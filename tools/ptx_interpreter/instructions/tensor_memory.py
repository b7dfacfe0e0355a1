"""tcgen05: allocating tensor memory, loading from it, and the fences between threads."""

from collections.abc import Iterator

import numpy as np

from tools.ptx_interpreter.faults import Kind, Relaxed, require, require_aligned
from tools.ptx_interpreter.instructions.barriers import shared_addresses
from tools.ptx_interpreter.instructions.table import as_list, instruction
from tools.ptx_interpreter.machine import Cta, Meeting
from tools.ptx_interpreter.memory import QUARTERS
from tools.ptx_interpreter.ordering import Access, Cells
from tools.ptx_interpreter.warp import LANES, Op, Wait, Warp

GROUP = "cta_group::(<ctas>[12])"


def group_of(warp: Warp, op: Op) -> list[Cta]:
    """The CTAs whose tensor memory an instruction works on."""
    return warp.cluster.pair(warp.cta) if op.fields["ctas"] == "2" else [warp.cta]


def tensor_access(warp: Warp, op: Op, pipelined_after: int = 0) -> Access:
    """Asynchronous tcgen05 work follows a barrier only from the next tcgen05.fence::after_thread_sync on."""
    unfenced = warp.knows if Relaxed.THREAD_SYNC_FENCES in warp.cluster.relaxed else 0
    return Access(warp.cluster.events.new(), warp.tensor_knows | unfenced | pipelined_after, op.line, True)


def _column_count(warp: Warp, op: Op) -> int:
    count = warp.uniform(warp.read(op.operands[1], 32))
    require(count in (32, 64, 128, 256, 512), f"{count} columns are no power of two from 32 to 512")
    return count


def _meet_peer(warp: Warp, op: Op, terms: object) -> Meeting:
    """Join the other CTA's warp in this collective instruction, if it takes a pair."""
    meeting = Meeting(terms)
    if op.fields["ctas"] == "2":
        warp.cta.pair_meetings += 1
        meeting = warp.cluster.pair_meetings.setdefault((warp.cta.rank // 2, warp.cta.pair_meetings), meeting)
        require(meeting.terms == terms, f"the CTAs of a pair disagree: {meeting.terms} and {terms}")
    meeting.present.add(warp.cta)
    return meeting


@instruction(f"tcgen05.alloc.{GROUP}.sync.aligned(.(<space>shared::cta))?.b32", 2, together="warp")
def allocate(warp: Warp, op: Op) -> Iterator[Wait]:
    count, tensor, ctas = _column_count(warp, op), warp.cta.tensor, group_of(warp, op)
    owner, offset = warp.cluster.locate(
        warp.uniform(shared_addresses(warp, op.operands[0], op.fields["space"]))
    )
    require(owner is warp.cta, "the result must go to this CTA's shared memory")
    require_aligned(offset, 4, "the result's address")
    require(tensor.may_allocate, "the CTA has given up its right to allocate")
    require(count <= tensor.largest_request, "an allocation may not be larger than an earlier one")
    tensor.largest_request = count
    for cta in ctas:
        cta.visit(warp.knows)
    meeting = _meet_peer(warp, op, ("alloc", count))
    yield Wait(lambda: len(meeting.present) == len(ctas), "the other CTA of its pair")
    yield Wait(lambda: tensor.free_places(count), "free tensor memory")
    if meeting.outcome is None:
        meeting.outcome = warp.cluster.rng.choice(tensor.free_places(count))
    access = warp.access(op)
    tensor.allocations[meeting.outcome] = (count, access)
    owner.shared.note(Cells.span(offset, 4), access, is_write=True)
    owner.shared.data[offset : offset + 4].view("u4")[0] = meeting.outcome


@instruction(f"tcgen05.dealloc.{GROUP}.sync.aligned.b32", 2, together="warp")
def free(warp: Warp, op: Op) -> Iterator[Wait]:
    column, count = warp.uniform(warp.read(op.operands[0], 32)), _column_count(warp, op)
    tensor, ctas = warp.cta.tensor, group_of(warp, op)
    if column not in tensor.allocations and Relaxed.REPEATED_DEALLOC in warp.cluster.relaxed:
        require((column, count) in tensor.freed, "these columns were never allocated")
        return
    held, _ = tensor.allocations.get(column, (0, None))
    require(held == count, f"there is no allocation of {count} columns at {column:#x}")
    cells = tensor.cells(column, count)
    # Either CTA of a pair may free the columns of both, so all work on both must be over.
    access = Access(0, warp.knows | warp.loaded, op.line, asynchronous=False)
    for cta in ctas:
        cta.tensor.ledger.conflicts(cells, access, is_write=True)
        cta.tensor.ledger.unwritten |= cells.bits
    meeting = _meet_peer(warp, op, ("dealloc", column, count))
    del tensor.allocations[column]
    tensor.freed.add((column, count))
    if warp.cluster.rng.random() < 0.5:  # it "may block"
        yield Wait(lambda: len(meeting.present) == len(ctas), "the other CTA of its pair")


@instruction(f"tcgen05.relinquish_alloc_permit.{GROUP}.sync.aligned", 0, together="warp")
def relinquish(warp: Warp, op: Op) -> None:
    warp.cta.tensor.may_allocate = False


def _fragment(shape: str, registers: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the column, from the address on, for each register of each thread."""
    register, thread = np.indices((registers, LANES))
    if shape == "32x32b":
        return thread, register
    return thread // 4 + register // 2 % 2 * 8, register // 4 * 8 + thread % 4 * 2 + register % 2


@instruction(
    "tcgen05.ld.sync.aligned.(<shape>32x32b|16x256b).x(<count>1|2|4|8|16|32|64|128).b32", 2, together="warp"
)
def load(warp: Warp, op: Op) -> None:
    results, shape = as_list(op.operands[0]), op.fields["shape"]
    require(
        len(results) == int(op.fields["count"]) * (1 if shape == "32x32b" else 4),
        "a vector of the wrong length",
    )
    lane, column = divmod(warp.uniform(warp.address(op.operands[1], 32)), 1 << 16)
    quarter, tensor, (lanes, columns) = warp.index % QUARTERS, warp.cta.tensor, _fragment(shape, len(results))
    detail = f"this warp may load only from lane {quarter * LANES} on, not {lane}"
    require(lane // LANES == quarter and lane % (lanes.max() + 1) == 0, detail, Kind.OUT_OF_BOUNDS)
    access = tensor_access(warp, op)
    tensor.ledger.read(tensor.cells(column, int(columns.max()) + 1, quarter), access)
    for result in results:
        warp.read(result, 32)  # an earlier load must not be on its way here
        warp.registers[result.slot] = None

    def perform() -> None:
        for result, values in zip(results, tensor.data[lane + lanes, column + columns], strict=True):
            warp.registers[result.slot] = values

    warp.loads.append((access.event, perform))
    if Relaxed.LOAD_WAIT in warp.cluster.relaxed:
        wait_for_loads(warp, op)


@instruction("tcgen05.wait::ld.sync.aligned", 0, together="warp")
def wait_for_loads(warp: Warp, op: Op) -> None:
    for event, perform in warp.loads:
        perform()
        warp.loaded |= event
    warp.loads.clear()
    warp.tensor_knows |= warp.loaded
    if Relaxed.THREAD_SYNC_FENCES in warp.cluster.relaxed:
        fence_before(warp, op)


@instruction("tcgen05.fence::before_thread_sync", 0)
def fence_before(warp: Warp, op: Op) -> None:
    warp.knows |= warp.loaded


@instruction("tcgen05.fence::after_thread_sync", 0)
def fence_after(warp: Warp, op: Op) -> None:
    warp.tensor_knows |= warp.knows
